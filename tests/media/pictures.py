"""Image files for tests, and what llmsrv makes of them."""

import base64
import struct
import zlib
from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw

from llmsrv.media.decoding import ImageFile
from llmsrv.media.header import read_header
from llmsrv.media.processor import ImageProcessor

AS_IT_IS = ImageProcessor("qwen3vl_merger", token_side=1, max_tokens=1 << 22)


def noise(width, height, seed=0):
    return np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8)


def sign(word):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).text((256, 256), word, "black", font_size=120, anchor="mm")
    return image


def saved(image, kind="PNG", **options):
    file = BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def data_url(file, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def declaring(width, height):
    """Makes the start of a PNG of any size."""
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + chunk + struct.pack(">I", zlib.crc32(chunk))


def opened(file, processor=AS_IT_IS, owner=None):
    return ImageFile(file, read_header(file), processor, owner)


def tiles_of(file, processor=AS_IT_IS):
    return [tile.pixels().result() for tile in opened(file, processor).decode().tiles]
