"""Turns a user's file into text."""

import json
import os
import re
from pathlib import Path

from llmsrv.system.units import size_text


class TextFileError(ValueError):
    """A file cannot be read as text. The message names the file, the cause and the fix."""

    def __init__(self, path: Path, cause: str, hint: str) -> None:
        super().__init__(f"{str(path)!r}: {cause}; {hint}")
        self.cause = cause
        self.hint = hint


def read_text(path: Path, most_bytes: int = 4 << 20) -> str:
    """Reads UTF-8 or UTF-16, and gives the text without a byte order mark and with LF line ends. A pipe works too."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > most_bytes or len(data := file.read(most_bytes + 1)) > most_bytes:
                raise TextFileError(path, f"it is over {size_text(most_bytes)}", "check the path, or give a part of it")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise TextFileError(path, f"cannot read it ({error.strerror})", "check the path") from error
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise TextFileError(path, f"line {line} is not {error.encoding.upper()}", "save the file as UTF-8") from error
    # A file that was converted to Windows' line ends twice has several CRs before each LF.
    return re.sub("\r\r*\n?", "\n", text) if "\n" in text else text.replace("\r", "\n")
