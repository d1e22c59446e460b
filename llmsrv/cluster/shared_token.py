"""Reads, checks and makes the secret that a cluster's machines share."""

import os
import re
import secrets
from pathlib import Path

from llmsrv.system.errors import StartupError
from llmsrv.system.text_files import read_text

VARIABLE = "LLAMA_ARG_RPC_TOKEN"


def token_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "llmsrv" / "cluster-token"


def parse_token(text: str) -> str:
    """Gives the token without the space around it, or raises ValueError."""
    if not re.fullmatch(r"[!-~]{16,4096}", text.strip()):
        raise ValueError(
            "a token is one word of at least 16 ASCII characters; a worker takes the front's, "
            "and for a front `openssl rand -hex 24` makes one"
        )
    return text.strip()


def token_in_file(path: Path) -> str:
    """Gives the token on a file's only line that is neither blank nor a comment, or raises ValueError."""
    lines = [text for line in read_text(path).split("\n") if (text := line.strip()) and not text.startswith("#")]
    if len(lines) != 1:
        raise ValueError(f"{str(path)!r} has {len(lines)} lines of text; it should have the token and nothing else")
    return parse_token(lines[0])


def read_token(path: Path) -> str:
    try:
        return token_in_file(path)
    except ValueError as error:
        raise StartupError(f"the cluster's token: {error}") from error


def own_token() -> str:
    """Gives the front's own token. It is made once and kept, so that workers rejoin a front that is started again."""
    path = token_path()
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                print(secrets.token_hex(24), file=file)
    except OSError as error:
        raise StartupError(f"cannot keep a token in {str(path)!r} ({error.strerror}); give --rpc-token") from error
    return read_token(path)
