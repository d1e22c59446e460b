"""A model as data: coarse ops on flat [tokens, width] activations. reference.py defines what each one means.

Values are named by strings that are local to a block of ops and assigned once. A block reads its input as
`INPUT`, and its result is what its last op writes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from llmsrv.graph.weights import Weight

INPUT = "input"


@dataclass(frozen=True, eq=False)
class Rotation:
    """Turns dimensions i and i + len(frequencies) of each head by position * frequencies[i]; the rest stay."""

    frequencies: NDArray[np.float64]
    head_size: int


@dataclass(frozen=True)
class Rows:
    """Looks each token up in a table."""

    out: str
    table: Weight


@dataclass(frozen=True)
class Norm:
    """Root-mean-square normalization, times a weight."""

    out: str
    x: str
    weight: Weight
    epsilon: float


@dataclass(frozen=True)
class Linear:
    out: str
    x: str
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class Rope:
    out: str
    x: str
    rotation: Rotation


@dataclass(frozen=True)
class Attention:
    """Writes k and v to its layer's cache, then attends causally over what the cache holds."""

    out: str
    q: str
    k: str
    v: str
    heads: int
    scale: float


@dataclass(frozen=True)
class Act:
    """function(gate) * up."""

    out: str
    gate: str
    up: str
    function: Literal["silu"] = "silu"


@dataclass(frozen=True)
class Add:
    out: str
    a: str
    b: str


Op = Rows | Norm | Linear | Rope | Attention | Act | Add
Block = tuple[Op, ...]


@dataclass(frozen=True)
class AttentionCache:
    """What a layer remembers of each token."""

    kv_heads: int
    head_size: int
    rotation: Rotation | None  # how cached keys turn when their position changes
    window: int | None = None  # a token sees this many positions, itself included; None is all


@dataclass(frozen=True)
class Layer:
    ops: Block
    cache: AttentionCache | None


@dataclass(frozen=True)
class Graph:
    """A whole model, or a range of its layers. Without `embed` it takes hidden states; without `head` it gives them."""

    width: int
    embed: Block
    layers: tuple[Layer, ...]
    head: Block  # runs on output rows only, and ends with the Linear that gives logits

    def layer_range(self, start: int, stop: int) -> "Graph":
        return replace(
            self,
            embed=self.embed if start == 0 else (),
            layers=self.layers[start:stop],
            head=self.head if stop == len(self.layers) else (),
        )

    @property
    def caches(self) -> list[AttentionCache]:
        return [layer.cache for layer in self.layers if layer.cache]

    def ops(self) -> Iterator[Op]:
        yield from self.embed
        for layer in self.layers:
            yield from layer.ops
        yield from self.head

    def weights(self) -> list[Weight]:
        """Each weight once, though tied embeddings are used twice."""
        return list(dict.fromkeys(v for op in self.ops() for v in vars(op).values() if isinstance(v, Weight)))
