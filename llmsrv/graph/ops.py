"""A model as data: coarse ops on flat [tokens, width] activations. reference.py defines what each one means.

Values are named by strings that are local to a block of ops and assigned once. A block reads its input as
`INPUT`, and its result is what its last op writes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from llmsrv.graph.weights import Weight

INPUT = "input"

# "clamped_swiglu" is gpt-oss's: it clamps both of its inputs, and adds 1 to the second.
Activation = Literal["silu", "gelu", "gelu_tanh", "sigmoid", "clamped_swiglu"]
SWIGLU_LIMIT, SWIGLU_SLOPE = 7.0, 1.702

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Rotation:
    """Turns dimensions i and i + len(frequencies) of each head by position * frequencies[i]; the rest stay."""

    frequencies: NDArray[np.float64]
    head_size: int


@dataclass(frozen=True)
class Rows:
    """Looks each token up in a table, or its position, or its segment."""

    out: str
    table: Weight
    by: Literal["token", "position", "segment"] = "token"


@dataclass(frozen=True)
class Norm:
    """Root-mean-square normalization, times a weight. A weight narrower than x treats each head of its size alone."""

    out: str
    x: str
    weight: Weight
    epsilon: float
    centred: bool = False  # takes the mean off first, which makes it a layer norm
    bias: Weight | None = None


@dataclass(frozen=True)
class Linear:
    out: str
    x: str
    weight: Weight
    bias: Weight | None = None
    cap: float | None = None  # y becomes cap * tanh(y / cap)


@dataclass(frozen=True)
class Rope:
    out: str
    x: str
    rotation: Rotation


@dataclass(frozen=True)
class Attention:
    """Writes k and v to its layer's cache, then attends over what that holds. A layer that borrows has neither."""

    out: str
    q: str
    k: str | None
    v: str | None
    heads: int
    scale: float
    cap: float | None = None  # of the scores, as in Linear
    sinks: Weight | None = None  # for each head, the score of one more position whose value is zero
    causal: bool = True  # or else each token sees its whole span


@dataclass(frozen=True)
class Act:
    """function(gate) * up. A gate of width 1 serves every column."""

    out: str
    gate: str
    up: str | None
    function: Activation = "silu"


@dataclass(frozen=True)
class Add:
    out: str
    a: str
    b: str


@dataclass(frozen=True)
class Scale:
    """x times a weight, which repeats if it is narrower."""

    out: str
    x: str
    weight: Weight


@dataclass(frozen=True)
class Columns:
    out: str
    x: str
    start: int
    count: int


@dataclass(frozen=True)
class Join:
    """The columns of a, then those of b."""

    out: str
    a: str
    b: str


class Affine(NamedTuple):
    weight: Weight
    bias: Weight | None = None


class Expert(NamedTuple):
    """down(function(gate(x)) * up(x))"""

    gate: Affine
    up: Affine
    down: Affine


@dataclass(frozen=True, eq=False)
class Experts:
    """Sends each token to the `used` experts with the best scores, ties by lower number, and sums what they give,
    best first, weighted by the softmax of the scores. All experts have the same shapes and types.
    """

    out: str
    x: str
    scores: str
    experts: tuple[Expert, ...]
    used: int
    function: Activation = "silu"
    renormalized: bool = True  # the softmax is over the chosen scores, and not over all
    gains: Weight | None = None  # one more factor for each expert


@dataclass(frozen=True)
class GatedDelta:
    """A gated delta net, which updates its layer's recurrent state token by token.

    `x` has queries, keys and values side by side, and first goes through a causal convolution and SiLU.
    """

    out: str
    x: str
    forget: str  # for each value head: the state decays by exp(rates * softplus(forget + forget_bias))
    learn: str  # and takes in the new value by sigmoid(learn)
    taps: Weight  # of the convolution: [taps * channels], oldest first
    rates: Weight
    forget_bias: Weight
    epsilon: float
    tiled: bool  # value head h reads key head h % key_heads, and not h // (value_heads / key_heads)


Op = Rows | Norm | Linear | Rope | Attention | Act | Add | Scale | Columns | Join | Experts | GatedDelta
Block = tuple[Op, ...]

_INPUT_FIELDS = ("x", "q", "k", "v", "gate", "up", "a", "b", "scores", "forget", "learn")


def inputs_of(op: object) -> dict[str, str]:
    """The values that an op reads, by field."""
    return {field: name for field in _INPUT_FIELDS if isinstance(name := getattr(op, field, None), str)}


def renamed(op: T, names: Mapping[str, str]) -> T:
    own: Any = op
    changed: T = replace(own, **{key: names.get(old, old) for key, old in (inputs_of(op) | {"out": own.out}).items()})
    return changed


def needs_every_row(op: object) -> bool:
    """Past the last such op, a backend may drop the rows that nothing is wanted from."""
    return isinstance(op, Rows | Rope | Attention | GatedDelta)


class CacheKind(IntEnum):
    """Each kind has a pool of its own. A cell of the first two holds one token, and one of the last a whole state."""

    FULL = 0
    WINDOW = 1
    STATE = 2


@dataclass(frozen=True)
class AttentionCache:
    """What a layer remembers of each token."""

    kv_heads: int
    head_size: int
    rotation: Rotation | None  # how cached keys turn when their position changes
    window: int | None = None  # a token sees this many positions, itself included; None is all

    @property
    def kind(self) -> CacheKind:
        return CacheKind.WINDOW if self.window else CacheKind.FULL


@dataclass(frozen=True)
class RecurrentCache:
    """What a layer remembers of a whole sequence, in f32: the convolution's last inputs as [taps - 1, channels], then
    [value heads, key size, value size].
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def floats(self) -> int:
        return (self.taps - 1) * self.channels + self.value_heads * self.key_size * self.value_size


@dataclass(frozen=True)
class Layer:
    ops: Block
    cache: AttentionCache | RecurrentCache | None
    borrows: int = 0  # it attends over the cache of the layer this many before it


@dataclass(frozen=True)
class Graph:
    """A whole model, or a range of its layers. Without `embed` it takes hidden states; without `head` it gives them."""

    width: int  # of the hidden states
    embed: Block
    layers: tuple[Layer, ...]
    head: Block  # runs on output rows only, and ends with the Linear that gives logits
    longest_input: int = 0  # of an encoder, which reads each input as one span and writes no text

    def layer_range(self, start: int, stop: int) -> "Graph":
        return replace(
            self,
            embed=self.embed if start == 0 else (),
            layers=self.layers[start:stop],
            head=self.head if stop == len(self.layers) else (),
        )

    def cut_before(self, layer: int) -> int:
        """The last place, up to this one, where a range may start: a borrower stays with its lender."""
        for number in reversed(range(len(self.layers))):
            if number >= layer:
                layer = min(layer, number - self.layers[number].borrows)
        return layer

    @property
    def logits(self) -> Linear:
        last = self.head[-1]
        assert isinstance(last, Linear)
        return last

    @property
    def last_hidden_width(self) -> int:
        """Of an embedding."""
        return self.logits.weight.columns

    @property
    def caches(self) -> list[AttentionCache]:
        return [layer.cache for layer in self.layers if isinstance(layer.cache, AttentionCache)]

    @property
    def recurrent(self) -> list[RecurrentCache]:
        return [layer.cache for layer in self.layers if isinstance(layer.cache, RecurrentCache)]

    @property
    def window(self) -> int:
        """The widest, or 0 if no layer has one."""
        return max((cache.window or 0 for cache in self.caches), default=0)

    @property
    def can_shift(self) -> bool:
        """Whether turning cached keys is all that it takes to give tokens new positions."""
        return not self.recurrent and all(cache.rotation and not cache.window for cache in self.caches)

    def blocks(self) -> Iterator[tuple[Block, int]]:
        """Each block in turn, with the index in `caches` or `recurrent` of the cache that it uses, or -1."""
        yield self.embed, -1
        counts = {AttentionCache: 0, RecurrentCache: 0}
        indices: list[int] = []
        for layer in self.layers:
            if layer.cache:
                indices.append(counts[type(layer.cache)])
                counts[type(layer.cache)] += 1
            else:
                indices.append(indices[-layer.borrows] if layer.borrows else -1)
            yield layer.ops, indices[-1]
        yield self.head, -1

    def ops(self) -> Iterator[Op]:
        return (op for block, _ in self.blocks() for op in block)

    def weights(self) -> list[Weight]:
        """Each weight once, though tied embeddings are used twice."""
        return list(dict.fromkeys(weight for op in self.ops() for weight in _weights_in(tuple(vars(op).values()))))


def _weights_in(parts: tuple[object, ...]) -> Iterator[Weight]:
    for part in parts:
        if isinstance(part, Weight):
            yield part
        elif isinstance(part, tuple):
            yield from _weights_in(part)
