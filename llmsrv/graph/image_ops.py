"""The ops that only towers and the rows of images need."""

from dataclasses import dataclass

from llmsrv.graph.caches import AttentionCache
from llmsrv.graph.ops import Op, Widths


@dataclass(frozen=True)
class Deepstack(Op, inputs=("x",), mixes_tokens=False, reads_batch=True):
    """Adds to each row that the batch has an embedding for that embedding's columns from `start` on. Others stay."""

    x: str
    start: int

    def width(self, widths: Widths) -> int:
        return widths[self.x]


@dataclass(frozen=True)
class WriteKv(Op, inputs=("x", "k", "v"), mixes_tokens=True, reads_batch=False):
    """Writes k and v to its cache, for an Attention that only reads, and gives x as it is."""

    x: str
    k: str
    v: str
    cache: AttentionCache

    def width(self, widths: Widths) -> int:
        return widths[self.x]


@dataclass(frozen=True)
class Clamp(Op, inputs=("x",), mixes_tokens=False, reads_batch=False):
    """Raises what is under `low` to that, and lowers what is over `high`. Either may be infinite, and NaN stays."""

    x: str
    low: float
    high: float

    def width(self, widths: Widths) -> int:
        return widths[self.x]
