"""Reads an image that is in a request's body: a data URL, or bare base64."""

import binascii
import re
from collections.abc import Iterator
from io import BytesIO
from urllib.parse import unquote_to_bytes

from llmsrv.media.limits import ImageError, check_file_bytes

# Some clients put a second such start before a text that already has one.
_START = re.compile(r"\s{0,16}(?:data:([^,]{0,256}),\s{0,16}){0,2}", re.IGNORECASE)
_DIGITS = re.compile(r"[\w+/-]{16}", re.ASCII)  # base64 that is not called so
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SEND = "send a data: URL with the file's bytes in base64"
_OR_PATH = "or file://NAME for a file under the server's --media-path"
_LONGEST_PATH = 4096
_PIECE = 1 << 18  # characters handled in one call, which holds the GIL


def inline_bytes(text: str) -> bytes:
    """Decodes base64 with or without padding, in lines, in the URL-safe alphabet, or with percent escapes."""
    start = _START.match(text)
    assert start
    if len(text) < _LONGEST_PATH and text.startswith("/") and not text.startswith("/9j"):  # as a JPEG does
        raise ImageError(f"is a path; {_SEND}, {_OR_PATH}")
    file = BytesIO()
    pieces = _unescaped(text, start.end())
    if start[1] is not None and "base64" not in start[1].lower() and not _DIGITS.match(text, start.end()):
        file.writelines(pieces)  # a data URL that is only escaped
    else:
        try:
            file.writelines(_decoded(pieces))
        except binascii.Error:
            if start[1] is None:
                raise ImageError(f"is neither a URL nor valid base64; {_SEND}, {_OR_PATH}") from None
            raise ImageError(f"is not valid base64; {_SEND}") from None
    check_file_bytes(file.tell())
    return file.getvalue()


def _unescaped(text: str, place: int) -> Iterator[bytes]:
    while place < len(text):
        end = place + _PIECE
        if (escape := text.rfind("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(text[place:end])
        place = end


def _decoded(pieces: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        digits = rest + piece.translate(_FROM_URL_SAFE, b" \t\r\n=")
        whole = len(digits) // 4 * 4
        yield binascii.a2b_base64(digits[:whole], strict_mode=True)
        rest = digits[whole:]
    yield binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)
