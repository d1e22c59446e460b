"""The ops of hashed n-gram embeddings."""

from dataclasses import dataclass

from llmsrv.graph.caches import StateCache
from llmsrv.graph.graph import Graph
from llmsrv.graph.ops import Op, Widths, check_state
from llmsrv.graph.weights import Weight

LEAST_DOT = 1e-6


@dataclass(frozen=True)
class NgramRows(Op, inputs=(), mixes_tokens=True, reads_batch=True):
    """Hashes the n-grams that end with each token, and gives one row of a table for each head, side by side.

    The hash is the exclusive or of each token times its multiplier, in 64 bits. The heads are shared out evenly among
    2-grams, 3-grams and so on. The state has 1 more than each earlier token, latest first, or 0 for the boundary.
    """

    cache: StateCache
    table: tuple[Weight, ...]  # in parts of one type, whose rows follow each other
    multipliers: tuple[int, ...]  # for the token itself, then for the one before it, and so on
    sizes: tuple[int, ...]  # a head's row is hash % size + offset
    offsets: tuple[int, ...]
    boundary: int  # the token that stands for all that lie before its last occurrence, or before the sequence

    def __post_init__(self) -> None:
        check_state(self.cache, len(self.multipliers) - 1)

    @property
    def lengths(self) -> list[int]:
        """Gives the n of each head."""
        return [2 + head * self.cache.floats // len(self.sizes) for head in range(len(self.sizes))]

    def width(self, widths: Widths) -> int:
        return len(self.sizes) * self.table[0].columns


@dataclass(frozen=True)
class RootedDots(Op, inputs=("a", "b"), mixes_tokens=False, reads_batch=False):
    """Gives sign(d) * sqrt(max(|d|, LEAST_DOT)) for each head, where d is a . b over the root of the head's size."""

    a: str
    b: str
    heads: int

    def width(self, widths: Widths) -> int:
        return self.heads


def held_weights(graph: Graph) -> list[Weight]:
    """Lists the weights that take memory. An n-gram table does not, since its rows are read from its file."""
    mapped = {part for op in graph.ops() if isinstance(op, NgramRows) for part in op.table}
    return [weight for weight in graph.weights() if weight not in mapped]
