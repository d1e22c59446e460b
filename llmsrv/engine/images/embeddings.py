"""Keeps the embeddings of tiles within a fixed size, so that one which follows other text is not encoded again."""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from llmsrv.graph import Floats
from llmsrv.kv.tenants import Root


class TileKey(NamedTuple):
    root: Root
    digest: bytes
    tokens: int
    owner: int | None  # the id of a sequence that asked not to use the cache


@dataclass(slots=True)
class _Entry:
    embeddings: Floats
    slots: int  # a bit for each that it went through


class EmbeddingCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: OrderedDict[TileKey, _Entry] = OrderedDict()  # least recently used first

    def __contains__(self, key: TileKey) -> bool:
        return key in self._entries

    def use(self, key: TileKey, slot: int) -> Floats:
        self._entries.move_to_end(key)
        entry = self._entries[key]
        entry.slots |= 1 << slot
        return entry.embeddings

    def add(self, key: TileKey, embeddings: Floats, slot: int) -> None:
        """Adds what `make_room` has made room for."""
        self._entries[key] = _Entry(embeddings, 1 << slot)
        self.size += embeddings.nbytes

    def make_room(self, size: int, needed: Collection[TileKey]) -> bool:
        """Evicts until this many bytes are free. If only entries that are needed could make room, it evicts none."""
        if size + sum(self._entries[key].embeddings.nbytes for key in needed) > self.capacity:
            return False
        while self.size + size > self.capacity:
            self._remove(next(key for key in self._entries if key not in needed))
        return True

    def forget(self, tenant: str, slot: int) -> None:
        """Removes all that went through a slot."""
        for key, entry in list(self._entries.items()):
            if key.root.tenant == tenant and entry.slots & 1 << slot:
                self._remove(key)

    def _remove(self, key: TileKey) -> None:
        self.size -= self._entries.pop(key).embeddings.nbytes
