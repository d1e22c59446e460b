"""Seeded random weights and graphs that need no file."""

import gguf
import numpy as np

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
from llmsrv.graph.weights import Weight

FLOAT_TYPES = ["F32", "F16", "BF16"]
# Where each type keeps its f16 scales in a block, and about how large its codes get.
_QUANTIZED = {
    "Q8_0": ([0], 74),
    "Q4_0": ([0], 5),
    "Q4_1": ([0, 2], 9),
    "Q5_0": ([0], 9),
    "Q5_1": ([0, 2], 18),
    "Q4_K": ([0, 2], 300),
    "Q5_K": ([0, 2], 650),
    "Q6_K": ([208], 1400),
}
WEIGHT_TYPES = [*FLOAT_TYPES, *_QUANTIZED]


def matrix(rng: np.random.Generator, rows: int, columns: int, kind: str = "F32") -> Weight:
    """Quantized ones are random bytes, so that every bit of the format is exercised."""
    encoding = gguf.GGMLQuantizationType[kind]
    if kind in FLOAT_TYPES:
        values = rng.standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)
        return Weight(kind, kind, (rows, columns), gguf.quantize(values, encoding).view(np.uint8))
    block, size = gguf.GGML_QUANT_SIZES[encoding]
    data = rng.integers(0, 256, (rows, columns // block, size), np.uint8)
    offsets, spread = _QUANTIZED[kind]
    for offset in offsets:
        scales = rng.uniform(-1.7, 1.7, (rows, columns // block, 1)) / spread / columns**0.5
        data[:, :, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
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
