"""Each projector's tiles are those of its processor in transformers, to the last bit."""

import json
import os
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmsrv.media.processor import ImageProcessor
from llmsrv.media.sizes import Size
from tests.media.pictures import noise, opened, saved

RECORDS = Path(__file__).with_name("records.json")
SETTINGS = {
    "idefics3": {"token_side": 16, "tile_side": 64, "longest_side": 256},
    "qwen3vl_merger": {"token_side": 32, "min_tokens": 4, "max_tokens": 30},
    "qwen2.5vl_merger": {"token_side": 28, "min_tokens": 1, "max_tokens": 64},
    "gemma3": {"token_side": 14, "tile_side": 56},
    "gemma4v": {"token_side": 12, "max_tokens": 70},
    "gemma4uv": {"token_side": 6, "max_tokens": 280},
    "pixtral": {"token_side": 28, "longest_side": 200},
}
SIZES = [(320, 240), (97, 301), (112, 112), (9, 7), (500, 31), (42, 70)]


def record(projector, size):
    image = opened(saved(noise(*size), "BMP"), ImageProcessor(projector, **SETTINGS[projector])).decode()
    pixels = np.array([tile.pixels().result() for tile in image.tiles])
    text = zlib.crc32("@".join(image.frame).encode()) if projector == "idefics3" else None
    return [*pixels.shape[:3], zlib.crc32(pixels.tobytes()), text]


@pytest.mark.oracle
def test_the_records_are_those_of_transformers(tmp_path):
    for size in SIZES:
        (tmp_path / str(size)).write_bytes(saved(noise(*size)))
    jobs = json.dumps([[*each, str(tmp_path / str(size))] for each in SETTINGS.items() for size in SIZES])
    command = [os.environ.get("LLMSRV_ORACLE_PYTHON", sys.executable), Path(__file__).with_name("run_processors.py")]
    found = iter(json.loads(subprocess.run(command, input=jobs.encode(), stdout=subprocess.PIPE, check=True).stdout))
    theirs = {projector: [next(found) for _ in SIZES] for projector in SETTINGS}
    if os.environ.get("LLMSRV_WRITE_GOLDEN"):
        RECORDS.write_text(json.dumps(theirs).replace("]], ", "]],\n ") + "\n")
    assert theirs == json.loads(RECORDS.read_text())


@pytest.mark.parametrize("projector", SETTINGS)
def test_tiles_match_the_records(projector):
    assert [record(projector, size) for size in SIZES] == json.loads(RECORDS.read_text())[projector]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 65535), st.integers(1, 65535), st.integers(16, 300), st.integers(0, 16))
def test_any_shape_gets_whole_tokens_within_the_limit(width, height, most, least):
    for projector, usual in SETTINGS.items():
        processor = replace(ImageProcessor(projector, **usual), min_tokens=least, max_tokens=most)
        for each in (processor, processor.with_low_detail()):
            plan = each.plan(Size(width, height))
            assert 0 < each.grid_tokens(plan) <= most and len(each.frame(plan)) == len(plan.tile_sizes) + 1
            assert all(length > 0 and length % each.token_side == 0 for size in plan.tile_sizes for length in size)


@pytest.mark.parametrize(
    ("processor", "usual", "low"),
    [
        (ImageProcessor("idefics3", 64, tile_side=512, longest_side=2048), 13 * 64, 64),
        (ImageProcessor("qwen3vl_merger", 32, max_tokens=4096), 32 * 24, 18 * 13),
        (ImageProcessor("gemma4v", 48, max_tokens=280), 19 * 14, 9 * 7),
        (ImageProcessor("pixtral", 28, longest_side=1540), 37 * 28, 20 * 15),
    ],
)
def test_low_detail_takes_fewer_tokens(processor, usual, low):
    counts = [each.grid_tokens(each.plan(Size(1024, 768))) for each in (processor, processor.with_low_detail())]
    assert counts == [usual, low]
