"""Reads a file:// URL from the one folder that the operator allows."""

import os
import stat
from pathlib import Path
from urllib.parse import unquote

from llmsrv.media.limits import ImageError, check_file_bytes

_LONGEST_URL = 4096


def read_file(url: str, folder: Path | None) -> bytes:
    """Reads file://NAME from the folder. An absolute path, `..` and links are followed only if they end in it."""
    if folder is None:
        raise ImageError(
            "is a file: URL, and this server reads no path for a client; "
            "send the image as a data: URL, or start the server with --media-path"
        )
    try:
        root = Path(os.path.realpath(folder))
        name = unquote(url[len("file:") : _LONGEST_URL].removeprefix("//"))
        descriptor = _open_beneath(root, Path(os.path.realpath(root / name)).relative_to(root))
    except (OSError, ValueError, RecursionError):
        # One answer for all, so that a client learns nothing of what is outside the folder.
        raise ImageError("names no readable file under --media-path; write file://NAME for a file there") from None
    with os.fdopen(descriptor, "rb") as file:
        check_file_bytes(size := os.fstat(descriptor).st_size)
        return file.read(size)


def _open_beneath(root: Path, path: Path) -> int:
    """Opens a regular file and follows no link, in case one has been made since the path was resolved."""
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in path.parts:
            inner = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = inner
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise ValueError("it is not a regular file")
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
