"""Runs transformers' image processors. Reads [projector, settings, file] lists from stdin, and writes their records."""

import json
import sys
import zlib
from types import SimpleNamespace

import numpy as np
from PIL import Image
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

RAW = {"do_rescale": False, "do_normalize": False}


def idefics3(image, token_side, tile_side, longest_side):
    sizes = {"size": {"longest_edge": longest_side}, "max_image_size": {"longest_edge": tile_side}}
    found = Idefics3ImageProcessorPil(**sizes, **RAW)([image], return_row_col_info=True)
    names = {"fake_image_token": "<fake_token_around_image>", "global_image_tag": "<global-img>", "image_token": "@"}
    text = Idefics3Processor.replace_image_token(SimpleNamespace(image_seq_len=1, **names), found, 0)
    return [np.moveaxis(tile, 0, -1) for tile in found["pixel_values"][0]], text


def qwen(image, token_side, min_tokens, max_tokens):
    patch, size = token_side // 2, {"shortest_edge": min_tokens, "longest_edge": max_tokens}
    size = {name: tokens * token_side**2 for name, tokens in size.items()}
    found = Qwen2VLImageProcessorPil(patch_size=patch, temporal_patch_size=1, size=size, **RAW)([image])
    _, rows, columns = found["image_grid_thw"][0]
    patches = np.asarray(found["pixel_values"]).reshape(rows // 2, columns // 2, 2, 2, 3, patch, patch)
    return [patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3)], None


def gemma3(image, token_side, tile_side):
    found = Gemma3ImageProcessorPil(size={"height": tile_side, "width": tile_side}, **RAW)([image])
    return [np.moveaxis(found["pixel_values"][0], 0, -1)], None


def gemma4(image, token_side, max_tokens):
    patch = token_side // 3
    found = Gemma4ImageProcessorPil(patch_size=patch, max_soft_tokens=max_tokens, **RAW)([image])
    columns, rows = np.asarray(found["image_position_ids"][0]).max(axis=0) + 1
    patches = np.asarray(found["pixel_values"][0])[: rows * columns].reshape(rows, columns, patch, patch, 3)
    return [patches.transpose(0, 2, 1, 3, 4).reshape(rows * patch, columns * patch, 3)], None


def pixtral(image, token_side, longest_side):
    patch = {"height": token_side, "width": token_side}
    found = PixtralImageProcessorPil(patch_size=patch, size={"longest_edge": longest_side}, **RAW)([image])
    return [np.moveaxis(found["pixel_values"][0], 0, -1)], None


# Gemma 4 Unified's own processor needs torchvision. Its rule for sizes is Gemma 4's.
PROCESSORS = {"idefics3": idefics3, "qwen3vl_merger": qwen, "qwen2.5vl_merger": qwen, "gemma3": gemma3}
PROCESSORS |= {"gemma4v": gemma4, "gemma4uv": gemma4, "pixtral": pixtral}


def record(projector, settings, path):
    tiles, text = PROCESSORS[projector](Image.open(path), **settings)
    pixels = np.asarray(tiles).astype(np.uint8)
    return [*pixels.shape[:3], zlib.crc32(pixels.tobytes()), text and zlib.crc32(text.encode())]


json.dump([record(*job) for job in json.load(sys.stdin)], sys.stdout)
