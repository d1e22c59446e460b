"""A vision tower as data: a graph of parts, and the host's work between them."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmsrv.graph.graph import Graph
from llmsrv.graph.weights import Bytes, Floats, Ints, Weight


@dataclass(frozen=True)
class LazyRows:
    """Stands for an array whose rows are computed when they are sliced, so that no step waits for all of them."""

    count: int
    make: Callable[[slice], Floats]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: slice) -> Floats:
        return self.make(rows)


class Pass(NamedTuple):
    """Asks for one part of a tower's graph to be run over some rows, in as many steps as the engine likes.

    Without windows, row i has cache index i, and an op that reads a cache sees as many cells as there are rows.
    """

    part: int
    rows: Floats | LazyRows  # [rows, the part's width]
    yx_positions: Ints | None = None  # [rows, 2]
    windows: Sequence[int] = ()  # the lengths of the runs of rows that see only each other; no step cuts one


# It is sent the result of each pass that it yields, and returns [tokens, the decoder's embedding width].
Passes = Generator[Pass, Floats, Floats]


@dataclass(frozen=True, eq=False)
class Tower:
    """Turns the pixels of one tile into the embeddings that a decoder reads."""

    graph: Graph
    encode: Callable[[Bytes], Passes]  # takes RGB, [height, width, 3], and leaves it as it is
    most_rows: int  # of one pass, for the largest tile
    most_tokens: int  # of one tile
    # All else that the embeddings depend on, for the fingerprint.
    host_weights: tuple[Weight, ...] = ()  # those that `encode` reads, such as a table of positions
    host_settings: tuple[object, ...] = ()  # numbers and strings, such as the projector's type and the pixels' mean
