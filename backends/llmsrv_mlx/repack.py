"""GGUF blocks in the forms that MLX multiplies by, worked out in NumPy.

An affine matrix is code * scale + bias, with a scale and a bias for each 32 inputs, and a row's codes as one
little-endian stream of bits.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from llmsrv.backend import BackendError
from llmsrv.graph import Bytes, Floats, Weight

GROUP = 32
_LARGEST_FP4 = 6

Parts = tuple[NDArray[Any], ...]  # floats alone, codes with scales, or codes with scales and biases


class Form(NamedTuple):
    mode: Literal["dense", "affine", "mxfp4"]
    bits: int = 0


def _half(blocks: Bytes, offset: int) -> Floats:
    return blocks[:, offset : offset + 2].view(np.float16).astype(np.float32)


def _nibbles(packed: Bytes) -> Bytes:
    """Unpacks 4-bit codes. GGUF has one run of them in the low halves of its bytes, and the next in the high halves."""
    return np.concatenate([packed & 15, packed >> 4], axis=-1)


def _stream_of_4(codes: Bytes) -> Bytes:
    pairs = codes.view(np.uint16)
    return (pairs | pairs >> 4).astype(np.uint8)


def _stream_of_5(codes: NDArray[np.integer]) -> Bytes:
    """Closes the gaps between two codes, then four, then eight, which then fill five bytes."""
    twos = codes.reshape(-1).view(np.uint16)
    fours = (twos & 31 | twos >> 8 << 5).view(np.uint32)
    eights = (fours & 1023 | fours >> 16 << 10).view(np.uint64)
    bits = eights & 0xFFFFF | eights >> 32 << 20
    stream = np.empty(len(bits), [("low", np.uint32), ("high", np.uint8)])
    stream["low"], stream["high"] = bits, bits >> 32
    return stream.view(np.uint8)


def _five_bit_block(blocks: Bytes, offset: int) -> Bytes:
    fifth = np.unpackbits(blocks[:, offset : offset + 4], axis=1, bitorder="little")
    return _stream_of_5(_nibbles(blocks[:, offset + 4 :]) | fifth << 4)


def _k_scales(blocks: Bytes) -> tuple[Floats, Floats]:
    """Unpacks eight 6-bit scales and minimums from twelve bytes. The last four use the first ones' top bits."""
    scales, minimums, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], axis=1)
    minimums = np.concatenate([minimums & 63, rest >> 4 | minimums >> 6 << 4], axis=1)
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minimums


def _centred(codes: NDArray[np.integer], scales: NDArray[np.floating], zero: int) -> Parts:
    return codes, scales, scales * np.float32(-zero)


def _q5_k(blocks: Bytes) -> Parts:
    low = _nibbles(blocks[:, 48:].reshape(-1, 4, GROUP)).reshape(-1, 8, GROUP)
    fifth = blocks[:, None, 16:48] >> np.arange(8, dtype=np.uint8)[:, None] & 1
    return _stream_of_5(low | fifth << 4), *_k_scales(blocks)


# Each takes [blocks, bytes of a block].
_EXACT: dict[str, tuple[Form, Callable[[Bytes], Parts]]] = {
    "Q8_0": (Form("affine", 8), lambda b: _centred(b[:, 2:] ^ 128, _half(b, 0), 128)),
    "Q4_0": (Form("affine", 4), lambda b: _centred(_stream_of_4(_nibbles(b[:, 2:])), _half(b, 0), 8)),
    "Q4_1": (Form("affine", 4), lambda b: (_stream_of_4(_nibbles(b[:, 4:])), _half(b, 0), _half(b, 2))),
    "Q5_0": (Form("affine", 5), lambda b: _centred(_five_bit_block(b, 2), _half(b, 0), 16)),
    "Q5_1": (Form("affine", 5), lambda b: (_five_bit_block(b, 4), _half(b, 0), _half(b, 2))),
    "Q4_K": (Form("affine", 4), lambda b: (_stream_of_4(_nibbles(b[:, 16:].reshape(-1, 4, GROUP))), *_k_scales(b))),
    "Q5_K": (Form("affine", 5), _q5_k),
    "MXFP4": (Form("mxfp4", 4), lambda b: (_stream_of_4(_nibbles(b[:, 1:])), b[:, 0])),
}
_DENSE = ("F32", "F16", "BF16")


def _requantize(values: Floats) -> Parts:
    groups = values.reshape(-1, GROUP)
    across = np.ascontiguousarray(groups.T)  # NumPy reduces a short last axis several times slower
    low, high = across.min(axis=0), across.max(axis=0)
    scales = (high - low) / np.float32(255)
    steps = np.divide(1, scales, out=np.zeros_like(scales), where=scales > np.finfo(np.float32).tiny)
    return ((groups - low[:, None]) * steps[:, None] + np.float32(0.5)).astype(np.uint8), scales, low


def _requantize_q6_k(blocks: Bytes) -> Parts:
    """Requantizes Q6_K, which most files have, in a quicker and closer way.

    Of the two runs of 16 in a group, the one with the
    larger scale stays exact, and the other is rounded to quarters of that scale.
    """
    low = _nibbles(blocks[:, :128].reshape(-1, 2, 64)).reshape(-1, 2, 4, GROUP)
    high = blocks[:, 128:192].reshape(-1, 2, 1, GROUP) >> np.arange(0, 8, 2, dtype=np.uint8)[:, None] & 3
    values = ((low | high << 4).view(np.int8) - 32).reshape(-1, 8, 2, 16).astype(np.float32)
    scales = blocks[:, 192:208].view(np.int8).reshape(-1, 8, 2).astype(np.float32)
    steps = np.where(np.abs(scales[..., 0]) >= np.abs(scales[..., 1]), scales[..., 0], scales[..., 1]) / np.float32(4)
    values *= (scales / np.where(steps == 0, np.float32(1), steps)[..., None])[..., None]
    values += np.float32(128.5)
    return _centred(np.minimum(values, 255, out=values).astype(np.uint8), _half(blocks, 208) * steps, 128)


@cache
def _is_readable(kind: str) -> bool:
    encoding = gguf.GGMLQuantizationType[kind]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[encoding][1]), np.uint8), encoding)
    except NotImplementedError:
        return False
    return True


def form_of(weight: Weight) -> Form:
    if not _is_readable(weight.type):
        raise BackendError(
            f"the mlx backend cannot run {weight.name!r}, whose type is {weight.type}; use another quantization"
        )
    if weight.type in _DENSE or len(weight.shape) == 1:
        return Form("dense")
    return _EXACT[weight.type][0] if weight.type in _EXACT else Form("affine", 8)


def is_requantized(weight: Weight) -> bool:
    return form_of(weight).mode != "dense" and weight.type not in _EXACT


def layout(form: Form, columns: int, float_type: type[np.floating]) -> list[tuple[int, type[np.generic]]]:
    """Gives the length of a row and the type of each part."""
    if form.mode == "dense":
        return [(columns, float_type)]
    codes, groups = (columns * form.bits // 8, np.uint8), columns // GROUP
    return [codes, (groups, np.uint8)] if form.mode == "mxfp4" else [codes, (groups, float_type), (groups, float_type)]


def longest_row(form: Form, parts: Parts) -> float:
    """Gives a length that no row exceeds. For codes it goes by the scales alone, as if each code were the largest."""
    if form.mode == "dense":
        peaks, each = parts[0].astype(np.float32, copy=False), 1
    elif form.mode == "mxfp4":
        peaks, each = np.ldexp(np.float32(_LARGEST_FP4), parts[1].astype(np.int32) - 127), GROUP
    else:
        _, scales, biases = parts
        peaks, each = np.maximum(np.abs(biases), np.abs(biases + scales * np.float32(2**form.bits - 1))), GROUP
    return math.sqrt(each * float(np.square(peaks).sum(axis=1).max()))


def packed_bytes(weight: Weight, float_bytes: int) -> int:
    parts = layout(form_of(weight), weight.columns, np.float16 if float_bytes == 2 else np.float32)
    return weight.rows * sum(length * np.dtype(kind).itemsize for length, kind in parts)


def repack(kind: str, rows: Bytes, factors: Floats | float = 1.0) -> Parts:
    """Turns some encoded rows of a matrix into parts with as many rows. `factors` are those of NVFP4's rows."""
    encoding = gguf.GGMLQuantizationType[kind]
    if kind == "F16":
        return (rows.view(np.float16),)
    blocks = rows.reshape(-1, gguf.GGML_QUANT_SIZES[encoding][1])
    if kind in _EXACT:
        parts = _EXACT[kind][1](blocks)
    elif kind == "Q6_K":
        parts = _requantize_q6_k(blocks)
    else:
        values = gguf.dequantize(rows, encoding)
        parts = (values,) if kind in _DENSE else _requantize(values * factors)
    return tuple(part.reshape(len(rows), -1) for part in parts)
