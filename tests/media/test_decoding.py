"""Images as people have them become the pixels that a viewer would show."""

import base64
import struct
from io import BytesIO
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from llmsrv.media import decode_job, decoding, inline
from llmsrv.media.header import read_header
from llmsrv.media.inline import inline_bytes
from llmsrv.media.limits import ImageError
from llmsrv.media.processor import ImageProcessor
from tests.media.pictures import AS_IT_IS, data_url, declaring, noise, opened, saved, tiles_of

PIXELS = noise(24, 16)
PICTURE = Image.fromarray(PIXELS)
ORANGE = Image.new("RGB", (24, 16), (250, 120, 10))
KINDS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    "file",
    [
        *(saved(ORANGE, kind) for kind in KINDS),
        saved(ORANGE, "JPEG", progressive=True),
        saved(ORANGE, "JPEG", exif=b"Exif\0\0broken"),
        saved(ORANGE, "JPEG") + b"a phone's video",
        saved(ORANGE.convert("CMYK"), "JPEG"),
        saved(ORANGE, "WEBP", lossless=True),
        saved(ORANGE.quantize()),
        *(saved(ORANGE, kind, save_all=True, append_images=[PICTURE]) for kind in ("MPO", "GIF", "WEBP", "PNG")),
    ],
    ids=len,
)
def test_each_format_gives_its_first_frame(file):
    (pixels,) = tiles_of(file)
    assert pixels.shape == (16, 24, 3) and np.abs(pixels - np.asarray(ORANGE, int)).max() <= 4


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_an_image_and_strips_change_no_pixel(kind, orientation, monkeypatch):
    monkeypatch.setattr(decode_job, "_STRIP_PIXELS", 120)
    file = saved(PICTURE, kind, exif=turned(orientation))
    plan, (found,) = decode_job.decode(file, read_header(file), ImageProcessor("gemma4v", 3, max_tokens=20))
    upright = ImageOps.exif_transpose(Image.open(BytesIO(file)))
    assert plan.steps[0] == ((9, 15) if 5 <= orientation <= 8 else (15, 9))
    assert found == upright.resize(plan.steps[0], Image.Resampling.BICUBIC).tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_large_image_is_shrunk_on_the_way_to_nearly_the_same_pixels(kind, monkeypatch):
    file = saved(PICTURE.resize((480, 320), Image.Resampling.BICUBIC), kind, exif=turned(6))
    job = file, read_header(file), ImageProcessor("gemma4v", 12, max_tokens=70)
    plan, (whole,) = decode_job.decode(*job)
    monkeypatch.setattr(decode_job, "LARGE_PIXELS", 1000)
    same_plan, (shrunk,) = decode_job.decode(*job)
    assert plan == same_plan and np.abs(np.subtract(list(whole), list(shrunk))).mean() < 2


@pytest.mark.parametrize(
    ("file", "greys"),
    [
        (saved(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 128], [0, 0, 0, 255]]])), [255, 127, 0]),
        (saved(np.uint8([[[0, 0], [0, 128], [9, 255]]])), [255, 127, 9]),
        (saved(np.uint8([[[0, 0, 0, 0], [7, 7, 7, 255]]]), "WEBP", lossless=True), [255, 7]),
        (saved(Image.fromarray(np.uint8([[0, 7]])).convert("P"), transparency=0), [255, 7]),
        (saved(Image.fromarray(np.uint8([[0, 7]])).convert("P"), "GIF", transparency=0), [255, 7]),
        (saved(np.uint8([[3, 7]]), transparency=3), [255, 7]),
        (saved(np.uint16([[0, 257, 32896, 65535]])), [0, 1, 128, 255]),
        (saved(np.uint16([[0, 514]]), transparency=0), [255, 2]),
        (saved(np.array([[True, False]])), [255, 0]),
    ],
    ids=lambda value: len(value),
)
def test_transparency_is_on_white_and_grey_is_scaled(file, greys):
    assert tiles_of(file)[0].tolist() == [[[grey] * 3 for grey in greys]]


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC.*JPEG"),
        (b"\0\0\0\x1cftypavif\0\0\0\0", "AVIF"),
        (b'<?xml version="1.0"?>\n<svg xmlns="a"/>', "SVG.*PNG"),
        (b"%PDF-1.7", "PDF.*text"),
        (b"<!DOCTYPE html><svg>", "web page"),
        (saved(ORANGE, "TIFF"), "TIFF"),
        (b"BMW cars are not images", "known format"),
        (b"", "empty"),
        (declaring(100_000, 100_000), "100000 x 100000 pixels"),
        (declaring(1, 1 << 20), "on a side"),
        (declaring(0, 1), "damaged"),
        (b"GIF89a" + struct.pack("<HH", 65535, 65535), "65535 x 65535"),
        (b"\xff\xd8\xff\xc0" + struct.pack(">HBHH", 17, 8, 60000, 50000), "50000 x 60000"),
        (b"\xff\xd8" + b"\xff\xfe\0\2" * 100_000, "damaged"),
        (b"RIFF\0\0\0\0WEBPVP8X" + bytes(8) + b"\xff\x1f\0" * 2, "8192 x 8192"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_is_enough_to_refuse(file, words):
    with pytest.raises(ImageError, match=words):
        read_header(file)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_short_is_damaged(kind):
    file = saved(noise(64, 64), kind)
    for length in (19, 40, len(file) // 2):
        with pytest.raises(ImageError, match="damaged"):
            tiles_of(file[:length])


def test_large_metadata_does_no_harm_and_may_still_turn_a_png():
    texts, long = PngImagePlugin.PngInfo(), "x" * (2 << 20)
    texts.add_text("workflow", long, zip=True)
    texts.add_itxt("XML:com.adobe.xmp", f'<a tiff:Orientation="3">{long}</a>', zip=True)
    name, chunk, *_ = texts.chunks[0]
    texts.chunks += [(name, chunk, True)] * 40  # after the pixels, and more than Pillow takes in all
    (pixels,) = tiles_of(saved(PICTURE, pnginfo=texts, icc_profile=long.encode()))
    assert (pixels == PIXELS[::-1, ::-1]).all()


def test_a_file_cannot_grow_after_its_header_has_passed():
    file = bytearray(saved(PICTURE, "GIF"))
    file[6:10] = struct.pack("<HH", 1, 1)
    with pytest.raises(ImageError, match="damaged"):
        tiles_of(bytes(file))


def test_a_file_is_decoded_once_for_each_owner_and_again_only_for_a_tower(monkeypatch):
    jobs, run = [], decoding._HELPERS.run
    monkeypatch.setattr(decoding._HELPERS, "run", lambda *job, **limits: jobs.append(job) or run(*job, **limits))
    monkeypatch.setattr(decoding, "_PIXELS", decoding._Recent(1))
    file, other = saved(PICTURE), saved(ORANGE)
    first = opened(file, owner="kim").decode()
    opened(other, owner="kim").decode()  # which takes the place of its pixels
    again = opened(file, owner="kim").recall()
    assert again == first and len(jobs) == 2
    assert opened(file, owner="lee").recall() is None
    assert opened(file, AS_IT_IS.with_low_detail(), "kim").recall() is None
    assert (again.tiles[0].pixels().result() == PIXELS).all() and len(jobs) == 3


def test_a_digest_is_of_the_pixels_and_their_shape():
    def digest(pixels, kind="PNG"):
        return opened(saved(pixels, kind)).decode().tiles[0].digest

    changed = PIXELS.copy()
    changed[-1, -1, -1] ^= 1
    assert digest(PIXELS) == digest(PIXELS, "BMP")
    assert len({digest(PIXELS), digest(changed), digest(PIXELS.reshape(24, 16, 3))}) == 3


FILE = saved(PICTURE)[:-2]
DIGITS = base64.b64encode(FILE).decode()


@pytest.mark.parametrize(
    "text",
    [
        DIGITS,
        DIGITS.rstrip("="),
        base64.urlsafe_b64encode(FILE).decode(),
        base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        data_url(FILE, "application/octet-stream"),
        f" DATA:;charset=utf-8;BASE64, {DIGITS}\n",
        f"data:image/jpeg;base64,{data_url(FILE)}",
        f"data:image/png;base64,{quote(DIGITS, safe='')}",
        f"data:image/png,{DIGITS}",
        f"data:image/png,{quote(FILE)}",
    ],
    ids=lambda text: text[:24],
)
def test_base64_as_clients_send_it(text, monkeypatch):
    monkeypatch.setattr(inline, "_PIECE", 37)
    assert inline_bytes(text) == FILE


@pytest.mark.parametrize("text", ["/home/kim/cat.png", f"b'{DIGITS}'", "é" * 8, "AAAAA"], ids=len)
def test_what_is_not_base64_is_refused(text):
    with pytest.raises(ImageError, match="base64"):
        inline_bytes(text)


@pytest.mark.parametrize("path", ["/home/kim/cat.png", "/tmp/cat", "cat.png", "~/cat", r"C:\Photos\cat.jpg"])
def test_a_plain_path_is_told_how_to_name_a_file(path):
    with pytest.raises(ImageError, match=r"file://NAME.*--media-path"):
        inline_bytes(path)
