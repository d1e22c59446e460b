"""The secret that a cluster's machines share."""

import os
import secrets
from pathlib import Path

from llmsrv.cli import values
from llmsrv.system.errors import StartupError

VARIABLE = "LLAMA_ARG_RPC_TOKEN"


def token_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "llmsrv" / "cluster-token"


def read_token(path: Path) -> str:
    try:
        return values.token_file(str(path))
    except ValueError as error:
        raise StartupError(f"the cluster's token: {error}") from error


def own_token() -> str:
    """Made once and kept, so that workers rejoin a front that has been started again."""
    path = token_path()
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                print(secrets.token_hex(24), file=file)
    except OSError as error:
        raise StartupError(f"cannot keep a token in {str(path)!r} ({error.strerror}); give --rpc-token") from error
    return read_token(path)
