"""Seeded random weights and graphs that need no file."""

from dataclasses import replace

import gguf
import numpy as np
from numpy.typing import NDArray

from llmsrv.graph import ops
from llmsrv.graph.ops import (
    INPUT,
    Act,
    Add,
    Attention,
    AttentionCache,
    Graph,
    Layer,
    Linear,
    Norm,
    Rope,
    Rotation,
    Rows,
)
from llmsrv.graph.weights import FLOAT_TYPES, Weight

# Where each type keeps its f16 scales in a block, and about how large its codes get.
_QUANTIZED = {
    "Q8_0": ([0], 74),
    "Q4_0": ([0], 5),
    "Q4_1": ([0, 2], 9),
    "Q5_0": ([0], 9),
    "Q5_1": ([0, 2], 18),
    "MXFP4": ([], 6),
    "Q4_K": ([0, 2], 300),
    "Q5_K": ([0, 2], 650),
    "Q6_K": ([208], 1400),
    "Q2_K": ([80, 82], 18),
    "Q3_K": ([108], 43),
    "IQ4_NL": ([0], 68),
    "IQ4_XS": ([0], 1250),
    "IQ1_S": ([0], 7),
    "IQ1_M": ([], 7),
    "IQ2_XXS": ([0], 80),
    "IQ2_XS": ([0], 80),
    "IQ2_S": ([0], 80),
    "IQ3_XXS": ([0], 160),
    "IQ3_S": ([0], 150),
}
WEIGHT_TYPES = [*FLOAT_TYPES, *_QUANTIZED]
USUAL_TYPES = [kind for kind in WEIGHT_TYPES if not kind.startswith(("IQ1", "IQ2", "IQ3"))]


def matrix(rng: np.random.Generator, rows: int, columns: int, kind: str = "F32") -> Weight:
    """Quantized ones are random bytes, so that every bit of the format is exercised."""
    encoding = gguf.GGMLQuantizationType[kind]
    if kind in FLOAT_TYPES:
        values = rng.standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)
        return Weight(kind, kind, (rows, columns), gguf.quantize(values, encoding).view(np.uint8))
    block, size = gguf.GGML_QUANT_SIZES[encoding]
    data = rng.integers(0, 256, (rows, columns // block, size), np.uint8)
    offsets, spread = _QUANTIZED[kind]

    def scales() -> NDArray[np.float16]:
        return np.asarray(rng.uniform(-1.7, 1.7, (rows, columns // block, 1)) / spread / columns**0.5, np.float16)

    for offset in offsets:
        data[:, :, offset : offset + 2] = scales().view(np.uint8)
    if kind == "MXFP4":  # a power of two
        data[:, :, 0] = data[:, :, 0] % 2 + round(127.5 - np.log2(spread * columns**0.5))
    if kind == "IQ1_M":  # in the top bits of its last four words
        data[:, :, 49::2] = data[:, :, 49::2] & 15 | (scales().view(np.uint16) >> np.arange(0, 16, 4) & 15) << 4
    return Weight(kind, kind, (rows, columns), data.reshape(rows, -1))


def vector(rng: np.random.Generator, size: int) -> Weight:
    return Weight.from_floats("vector", rng.uniform(0.5, 1.5, size))


def rotation(head_size: int, turned: int | None = None) -> Rotation:
    turned = turned or head_size
    return Rotation(10000.0 ** (-np.arange(0, turned, 2) / turned), head_size)


def transformer(
    seed: int = 0,
    *,
    kind: str = "F32",
    layers: int = 2,
    width: int = 64,
    heads: int = 4,
    kv_heads: int = 2,
    size: int = 32,
    vocabulary: int = 100,
    window: int | None = None,
) -> Graph:
    rng = np.random.default_rng(seed)
    turn = rotation(size)

    def layer() -> Layer:
        ops = (
            Norm("h", INPUT, vector(rng, width), 1e-5),
            Linear("q", "h", matrix(rng, heads * size, width, kind)),
            Linear("k", "h", matrix(rng, kv_heads * size, width, kind)),
            Linear("v", "h", matrix(rng, kv_heads * size, width, kind)),
            Rope("turned_q", "q", turn),
            Rope("turned_k", "k", turn),
            Attention("seen", "turned_q", "turned_k", "v", heads, size**-0.5),
            Linear("mixed", "seen", matrix(rng, width, heads * size, kind)),
            Add("middle", INPUT, "mixed"),
            Norm("f", "middle", vector(rng, width), 1e-5),
            Linear("gate", "f", matrix(rng, 2 * width, width, kind)),
            Linear("up", "f", matrix(rng, 2 * width, width, kind)),
            Act("gated", "gate", "up"),
            Linear("down", "gated", matrix(rng, width, 2 * width, kind)),
            Add("out", "middle", "down"),
        )
        return Layer(ops, AttentionCache(kv_heads, size, turn, window))

    table = matrix(rng, vocabulary, width, kind)
    head = (Norm("h", INPUT, vector(rng, width), 1e-5), Linear("logits", "h", matrix(rng, vocabulary, width, kind)))
    return Graph(width, (Rows("x", table),), tuple(layer() for _ in range(layers)), head)


def experts(
    rng: np.random.Generator, count: int, width: int, size: int, kind: str = "F32", *, biases: bool = False
) -> tuple[ops.Expert, ...]:
    def affine(rows: int, columns: int) -> ops.Affine:
        return ops.Affine(matrix(rng, rows, columns, kind), vector(rng, rows) if biases else None)

    return tuple(ops.Expert(affine(size, width), affine(size, width), affine(width, size)) for _ in range(count))


def delta_net(
    rng: np.random.Generator, cache: ops.RecurrentCache, width: int, kind: str = "F32", *, tiled: bool = False
) -> Layer:
    heads = cache.value_heads
    taps = Weight.from_floats("taps", rng.normal(0, 0.5, cache.taps * cache.channels))
    rates = Weight.from_floats("rates", -np.exp(rng.normal(-3, 1.5, heads)))  # some heads remember for long
    block = (
        Norm("h", INPUT, vector(rng, width), 1e-5),
        Linear("qkv", "h", matrix(rng, cache.channels, width, kind)),
        Linear("forget", "h", matrix(rng, heads, width, kind)),
        Linear("learn", "h", matrix(rng, heads, width, kind)),
        ops.GatedDelta("recalled", "qkv", "forget", "learn", taps, rates, vector(rng, heads), 1e-6, tiled),
        Norm("normed", "recalled", vector(rng, cache.value_size), 1e-5),
        Linear("mixed", "normed", matrix(rng, width, heads * cache.value_size, kind)),
        Add("out", INPUT, "mixed"),
    )
    return Layer(block, cache)


def hybrid(layers: str, *, kind: str = "F32", window: int = 20) -> Graph:
    """`layers` has words: full, window, recurrent, experts, or borrower, which attends over the layer before it."""
    rng, plain = np.random.default_rng(1), transformer(kind=kind, layers=len(layers.split()))

    def layer(word: str, usual: Layer) -> Layer:
        assert isinstance(usual.cache, AttentionCache)
        if word == "recurrent":
            return delta_net(rng, ops.RecurrentCache(1, 2, 32, 32, 4), plain.width, kind)
        if word == "experts":
            scores = Linear("scores", INPUT, matrix(rng, 5, plain.width))
            mixture = ops.Experts("mixed", INPUT, "scores", experts(rng, 5, plain.width, 32, kind), 2)
            return Layer((scores, mixture, Add("out", INPUT, "mixed")), None)
        if word == "borrower":
            own = (op for op in usual.ops if op.out not in ("k", "v", "turned_k"))
            return Layer(
                tuple(replace(op, k=None, v=None) if isinstance(op, Attention) else op for op in own), None, borrows=1
            )
        return Layer(usual.ops, replace(usual.cache, window=window if word == "window" else None))

    return replace(plain, layers=tuple(map(layer, layers.split(), plain.layers)))
