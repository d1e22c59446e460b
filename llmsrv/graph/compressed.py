"""The ops of attention over compressed KV, where one entry stands for a block of tokens and is both key and value.

A token sees the entries of the blocks that have ended, its own included. The last of those is its latest entry, which
an op takes from the token's row. It reads the earlier ones from an EntryCache, which it also writes.
"""

from dataclasses import dataclass

from llmsrv.graph.caches import EntryCache, Rotation, StateCache
from llmsrv.graph.ops import Op, Widths
from llmsrv.graph.weights import Weight


@dataclass(frozen=True)
class PairRope(Op, inputs=("x",), mixes_tokens=False, reads_batch=True):
    """Applies rope to the last dimensions of each head, in which it pairs 2i with 2i + 1."""

    x: str
    rotation: Rotation
    ratio: int = 1  # x is the latest entry at this ratio, and its position is that of its block's first token

    def width(self, widths: Widths) -> int:
        return widths[self.x]


@dataclass(frozen=True)
class Compress(Op, inputs=("x", "gates"), mixes_tokens=True, reads_batch=False):
    """Gives each token its latest entry, or zeros before the first.

    Each column of an entry is a mean of x over the block, weighted by the softmax of gates + position_bias. If blocks
    overlap, the inputs have two halves, and the mean also takes in the block before: the first half of that one, and
    the second half of its own.

    The state is the latest entry, and then for each half a running softmax: the greatest gate, the sum of the
    weights, and the weighted sum.
    """

    x: str
    gates: str
    cache: StateCache
    position_bias: Weight  # a vector of [ratio, columns of the gates]
    ratio: int
    overlaps: bool

    def __post_init__(self) -> None:
        if self.cache.floats != self.state_floats(self.size, overlaps=self.overlaps):
            raise ValueError(f"the state {self.cache.name!r} does not fit entries of {self.size}")

    @staticmethod
    def state_floats(size: int, *, overlaps: bool) -> int:
        return (7 if overlaps else 4) * size

    @property
    def halves(self) -> int:
        return 2 if self.overlaps else 1

    @property
    def size(self) -> int:
        return self.position_bias.columns // self.ratio // self.halves

    def width(self, widths: Widths) -> int:
        return self.size


@dataclass(frozen=True)
class TopEntries(Op, inputs=("q", "weights", "latest"), mixes_tokens=True, reads_batch=False):
    """Gives the numbers of the best `count` entries in rising order, and then -1 if there are fewer.

    An entry's score is the sum over the heads of weight * max(0, q . entry). Ties go to the earlier entry.
    """

    q: str
    weights: str  # one for each head
    latest: str
    cache: EntryCache
    count: int

    def width(self, widths: Widths) -> int:
        return self.count


@dataclass(frozen=True)
class CompressedAttention(Op, inputs=("q", "kv", "latest", "chosen"), mixes_tokens=True, reads_batch=False):
    """Attends with one softmax over the tokens in a sliding window, and over any compressed entries."""

    q: str
    kv: str  # the token's own entry, which all heads share
    latest: str | None
    chosen: str | None  # from TopEntries at the same ratio. Without it, a token attends to all that it sees
    cache: EntryCache  # of the window
    compressed: EntryCache | None
    scale: float
    sinks: Weight  # as in Attention

    def __post_init__(self) -> None:
        if not self.cache.window or (self.latest is None) != (self.compressed is None):
            raise ValueError("compressed attention needs a window, and both a latest entry and its cache or neither")
        if self.chosen and not self.compressed:
            raise ValueError("only compressed entries can be chosen")

    def width(self, widths: Widths) -> int:
        return widths[self.q]
