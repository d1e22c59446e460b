"""KV that lies outside the pool, ready to be read into a sequence's pages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from llmsrv.graph import Bytes, CacheKind


class SideRecord(NamedTuple):
    """What layers with a window or a recurrent state need in order to go on from some position."""

    kind: CacheKind
    position: int  # of the first cell of a window's, which starts a page; or the tokens that a state has taken in
    data: Bytes  # [cells, cell_bytes]


@dataclass(frozen=True)
class StoredKv:
    """KV in a file or a tier. Both functions may wait for the disk, and may raise OSError or KvFileError."""

    length: int  # of the sequence's leading tokens
    block: Callable[[int], Bytes]  # by index
    records: Callable[[int], Iterator[SideRecord]] = lambda _: iter(())  # for going on from this position, or near it
