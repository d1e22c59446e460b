"""KV that lies outside the pool, ready to be read into a sequence's pages."""

from collections.abc import Callable
from dataclasses import dataclass

from llmsrv.graph import Bytes


@dataclass(frozen=True)
class StoredKv:
    length: int  # of the sequence's leading tokens
    block: Callable[[int], Bytes]  # by index; it waits for the disk, and may raise OSError or KvFileError
