"""Decodes, turns, flattens, resizes and cuts an image with Pillow. Only helper processes import this."""

import struct
import warnings
from collections.abc import Callable
from io import BytesIO

from PIL import ExifTags, Image, ImageFile, PngImagePlugin
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.Image import Resampling, Transpose
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from llmsrv.media.header import Header
from llmsrv.media.limits import LARGE_PIXELS
from llmsrv.media.processor import ImageProcessor, Plan
from llmsrv.media.sizes import Size

# Each reads the first frame. A phone's MPO is a JPEG with more frames after it.
_READERS: dict[str, Callable[[BytesIO], ImageFile.ImageFile]] = {
    "PNG": PngImageFile,
    "JPEG": JpegImageFile,
    "WebP": WebPImageFile,
    "GIF": GifImageFile,
    "BMP": BmpImageFile,
}
_TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)  # the upright image's rows are the file's columns
_FROM_THE_END = (3, 4, 7, 8)  # and its top is the file's last row or column
_STRIP_PIXELS = 1 << 20
_PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_MAY_HOLD_ORIENTATION = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")

PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # one text may take what Pillow allows all together


def decode(file: bytes, header: Header, processor: ImageProcessor) -> tuple[Plan, list[bytes]] | None:
    """Gives the plan for the upright image and each tile's RGB bytes, or None if the file is damaged."""
    resample = Resampling[processor.filter_name]
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd metadata, which they would quote in the log
            plan, image = _upright(file, header, processor, resample)
    except (MemoryError, RecursionError):
        raise
    except Exception:  # Pillow's parsers fail in many ways
        return None
    for size in plan.steps:
        image = image.resize(size, resample)
    if not (side := plan.tile_side):
        return plan, [image.tobytes()]
    corners = [(left, top) for top in range(0, image.height, side) for left in range(0, image.width, side)]
    squares = [image.crop((left, top, left + side, top + side)).tobytes() for left, top in corners]
    return plan, [*squares, image.resize((side, side), resample).tobytes()]


def _upright(file: bytes, header: Header, processor: ImageProcessor, resample: Resampling) -> tuple[Plan, Image.Image]:
    """Gives the upright RGB image, made a strip at a time to save three whole copies of it.

    A large image is also narrowed to the plan's width on the way, so that not even a second copy is whole.
    """
    source = _READERS[header.format](BytesIO(_without_metadata(file) if header.format == "PNG" else file))
    if source.size != header.size:
        raise ValueError("the file declares two sizes, and only one has passed the limits")
    if header.format == "PNG":
        source.load()  # its EXIF may follow the pixels
    orientation = _orientation(source)
    is_sideways = orientation in _SIDEWAYS
    plan = processor.plan(Size(source.height, source.width) if is_sideways else Size(*source.size))
    width, height = plan.steps[0]
    is_large = header.pixels > LARGE_PIXELS
    if is_large:  # libjpeg can decode at a half, a quarter or an eighth of the size
        source.draft(None, (height, width) if is_sideways else (width, height))
    row_length, rows = (source.height, source.width) if is_sideways else source.size
    width = min(width, row_length) if is_large else row_length
    result = Image.new("RGB", (width, rows))
    step = max(_STRIP_PIXELS // row_length, 1)
    for top in range(0, rows, step):
        strip = _on_white(_upright_rows(source, orientation, top, min(top + step, rows)))
        result.paste(strip.resize((width, strip.height), resample), (0, top))
    source.close()
    return plan, result


def _without_metadata(png: bytes) -> bytes:
    """Cuts out the texts and the profile that have no effect, since Pillow refuses a file in which they are large."""
    kept, start, place = BytesIO(), 0, 8
    while place + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, place)
        end = place + 12 + length
        if kind == b"IEND":
            break
        if kind in _PNG_METADATA and not png.startswith(_MAY_HOLD_ORIENTATION, place + 8):
            kept.write(memoryview(png)[start:place])
            start = end
        place = end
    if not start:
        return png
    kept.write(memoryview(png)[start:])
    return kept.getvalue()


def _orientation(source: Image.Image) -> int:
    try:
        found = source.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # viewers too show an image whose metadata is broken
        return 1
    return found if isinstance(found, int) else 1


def _upright_rows(source: Image.Image, orientation: int, start: int, stop: int) -> Image.Image:
    is_sideways = orientation in _SIDEWAYS
    if orientation in _FROM_THE_END:
        rows = source.width if is_sideways else source.height
        start, stop = rows - stop, rows - start
    strip = source.crop((start, 0, stop, source.height) if is_sideways else (0, start, source.width, stop))
    return strip.transpose(_TURNS[orientation]) if orientation in _TURNS else strip


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = _in_eight_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """Scales 16-bit grey, which Pillow's own conversion would clip, and makes its transparent level white."""
    clear = grey.info.pop("transparency", None)
    levels = [255 if level == clear else (level + 128) // 257 for level in range(1 << 16)]
    return grey.convert("I").point(levels, "L")
