"""Tells an image's format and size from its file's header, whatever its media type claims.

Pillow would also parse the metadata, on which a crafted file can make it spend minutes or gigabytes. So it opens a file
only in a helper process, and only once the size that is read here has passed the limits.
"""

import re
import struct
from typing import NamedTuple

from llmsrv.media.limits import MOST_PIXELS, MOST_SIDE, MOST_WEBP_PIXELS, ImageError
from llmsrv.media.sizes import Size

_CONVERT = "convert it to PNG, JPEG, WebP, GIF or BMP"
_OTHER_FORMATS = (
    (rb"....ftypavi[fs]", "an AVIF image", _CONVERT),
    (rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", "a HEIC image", "export it as JPEG"),
    (rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ", "a video", "send some of its frames as images"),
    (rb"RIFF....WAVE|ID3|fLaC|OggS|\xff[\xfb\xf3\xf2]", "a recording", "send its transcript as text"),
    (rb"%PDF", "a PDF", "send its text, or each page as a PNG"),
    (rb"II\*\0|MM\0\*", "a TIFF image", _CONVERT),
    (rb"\xff\x0a|....JXL ", "a JPEG XL image", _CONVERT),
    (rb"\0\0\x01\0", "an ICO icon", _CONVERT),
    (rb"(?i)\W{0,16}<(!doctype )?html", "a web page", "send the image itself"),
    (rb"\W{0,16}(<.*)?<svg", "an SVG drawing", "render it as a PNG, or send its source as text"),
)
_JPEG_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")  # of a segment that has a length
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_SEGMENTS, _MOST_PADDING = 2048, 1024


class Header(NamedTuple):
    format: str
    size: Size  # as it is stored, before EXIF turns it

    @property
    def pixels(self) -> int:
        return self.size.width * self.size.height


def read_header(file: bytes) -> Header:
    """Reads a header, and refuses an image of another format or of too many pixels."""
    for name, (signature, read_size) in _FORMATS.items():
        if re.match(signature, file, re.DOTALL):
            try:
                return _checked(Header(name, Size(*read_size(file))))
            except struct.error:
                raise damaged(name) from None
    if not file:
        raise ImageError("is empty; send the bytes of an image")
    for signature, what, fix in _OTHER_FORMATS:
        if re.match(signature, file[:1024], re.DOTALL):
            raise ImageError(f"is {what}, which llmsrv cannot read; {fix}")
    raise ImageError(f"is not an image of a known format; {_CONVERT}")


def damaged(format_name: str) -> ImageError:
    return ImageError(f"is a {format_name} file that is damaged or cut short; send the whole file, or save it again")


def _checked(header: Header) -> Header:
    width, height = header.size
    if width <= 0 or height <= 0:
        raise damaged(header.format)
    most = MOST_WEBP_PIXELS if header.format == "WebP" else MOST_PIXELS
    if header.pixels > most or max(width, height) > MOST_SIDE:
        limit = f"{most:,} in all and {MOST_SIDE:,} on a side"
        raise ImageError(f"has {width} x {height} pixels, and a {header.format} file may have {limit}; scale it down")
    return header


def _png_size(file: bytes) -> tuple[int, int]:
    kind, width, height = struct.unpack_from(">4sII", file, 12)
    return (width, height) if kind == b"IHDR" else (0, 0)


def _jpeg_size(file: bytes) -> tuple[int, int]:
    place = 2
    for _ in range(_MOST_SEGMENTS):
        if not (marker := _JPEG_MARKER.search(file, place, place + _MOST_PADDING)):
            break
        length, _, height, width = struct.unpack_from(">HBHH", file, marker.end())
        if marker[1][0] in _JPEG_FRAMES:
            return width, height
        place = marker.end() + length
    return 0, 0


def _webp_size(file: bytes) -> tuple[int, int]:
    if file[12:16] == b"VP8X":
        width, height = (int.from_bytes(each, "little") for each in struct.unpack_from("3s3s", file, 24))
        return width + 1, height + 1
    if file[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", file, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", file, 26)
    return width & 0x3FFF, height & 0x3FFF


def _gif_size(file: bytes) -> tuple[int, int]:
    return struct.unpack_from("<HH", file, 6)


def _bmp_size(file: bytes) -> tuple[int, int]:
    is_of_os2 = file[14] == 12
    width, height = struct.unpack_from("<HH" if is_of_os2 else "<ii", file, 18)
    return width, abs(height)  # which is negative if the top row comes first


_FORMATS = {
    "PNG": (rb"\x89PNG", _png_size),
    "JPEG": (rb"\xff\xd8\xff", _jpeg_size),
    "WebP": (rb"RIFF....WEBP", _webp_size),
    "GIF": (rb"GIF8[79]a", _gif_size),
    "BMP": (rb"BM.{13}\0\0\0", _bmp_size),
}
