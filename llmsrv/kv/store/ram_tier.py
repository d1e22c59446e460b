"""The RAM tier, where a model's prompt cache is parked while the model is not loaded.

Conversations are kept whole, in blocks that they share as far as their keys agree. One lock guards the books of all
models, and is never held while KV is copied.
"""

import hashlib
import math
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from llmsrv.graph import Bytes
from llmsrv.graph.fingerprint import Fingerprint
from llmsrv.kv.index import common_length
from llmsrv.kv.slots import Held, Slots, packed
from llmsrv.kv.store.file_format import BLOCK_TOKENS
from llmsrv.kv.stored_kv import SideRecord, StoredKv
from llmsrv.kv.tenants import Root

MOST_CONVERSATIONS = 512  # of one model; each admission looks at all of its root's

Age = tuple[int, int]  # the lowest is evicted first


@dataclass(slots=True, eq=False)
class _Block:
    digest: bytes
    data: Bytes
    users: int = 0


@dataclass(slots=True, eq=False)
class _Conversation:
    root: Root
    keys: "array[int]"
    slots: int  # as in Page
    age: Age
    blocks: list[_Block] = field(default_factory=list)
    records: list[SideRecord] = field(default_factory=list)


class RamTier:
    """Holds the parked caches of all models within one capacity, and evicts the least recently used."""

    def __init__(self, capacity: float = math.inf) -> None:
        self.capacity = capacity
        self.lock = threading.RLock()
        self.caches: list[ParkedCache] = []
        self.clock = count()

    @property
    def size(self) -> int:
        return sum(each.size for each in self.caches)

    def resize(self, capacity: float) -> None:
        with self.lock:
            self.capacity = capacity
            while self.size > capacity and _evict(self.caches, (next(self.clock), 0)):
                pass


class ParkedCache:
    """One model's part of the RAM tier, and what its slots held."""

    def __init__(self, tier: RamTier, capacity: float = math.inf) -> None:
        self.capacity = capacity
        self.size = 0
        self.slots: Slots | None = None
        self.disk_marks: dict[bytes, int] = {}
        self.conversations: list[_Conversation] = []
        self._tier = tier
        self._blocks: dict[bytes, _Block] = {}
        self.fingerprint: Fingerprint | None = None
        with tier.lock:
            tier.caches = [*tier.caches, self]

    def keep_only_for(self, fingerprint: Fingerprint) -> None:
        """Drops what was computed otherwise, as when the model's file or flags have changed since."""
        before, self.fingerprint = self.fingerprint, fingerprint
        if before != fingerprint:
            self._clear()
        if before and before.model != fingerprint.model:
            self.slots = None

    def close(self) -> None:
        with self._tier.lock:
            self._clear()
            self.capacity = 0
            self._tier.caches = [each for each in self._tier.caches if each is not self]

    def now(self) -> int:
        return next(self._tier.clock)

    def find(self, keys: Sequence[int], root: Root, slot: int) -> StoredKv | None:
        """Finds the conversation that shares most with these keys, and notes that the slot has used it."""
        with self._tier.lock:
            candidates = [each for each in self.conversations if each.root == root and each.keys[0] == keys[0]]
            if not candidates:
                return None
            wanted = packed(keys)
            lengths = {each: common_length(each.keys, wanted) for each in candidates}
            best = max(candidates, key=lambda each: (lengths[each], -len(each.keys)))
            best.slots |= 1 << slot
            if lengths[best] >= len(best.keys) - BLOCK_TOKENS:  # and not just an opening that many share
                best.age = self.now(), 0
            blocks, records = best.blocks, best.records
            return StoredKv(lengths[best], lambda index: blocks[index].data, lambda _: iter(records))

    def keep(
        self,
        root: Root,
        keys: Sequence[int],
        slots: int,
        age: Age,
        export: Callable[[int], Bytes | None],
        records: Iterable[SideRecord],
    ) -> bool:
        """Stores as much of a conversation as evicting older ones makes room for, and says whether that was all.

        `export` gives a block by its index.
        """
        new = _Conversation(root, packed(keys), slots, age)
        with self._tier.lock:
            if keys and len(self.conversations) >= MOST_CONVERSATIONS and not _evict([self], age):
                return False
        is_whole = False
        try:
            is_whole = self._fill(new, export, records)
        finally:
            del new.keys[len(new.blocks) * BLOCK_TOKENS :]
            with self._tier.lock:
                for old in [each for each in self.conversations if each.root == root and is_whole]:
                    if old.age < age and old.keys == new.keys[: len(old.keys)]:
                        new.slots |= old.slots
                        self.remove(old)
                if new.blocks:
                    self.conversations.append(new)
                self._tier.resize(self._tier.capacity)
        return is_whole

    def forget(self, tenant: str, slot: int, erased: list[Held], kept: list[Held]) -> None:
        """Removes each conversation that a slot holds or has used, unless another slot holds all of it."""
        bit = 1 << slot

        def shared(conversation: _Conversation, held: Held) -> int:
            return common_length(conversation.keys, held.keys) if conversation.root == held.root else 0

        with self._tier.lock:
            for each in [each for each in self.conversations if each.root.tenant == tenant]:
                if each.slots & bit or any(shared(each, held) for held in erased):
                    holders = {held.slot for held in kept if shared(each, held) == len(each.keys)}
                    each.slots = each.slots & ~bit | sum(1 << number for number in holders)
                    if not holders:
                        self.remove(each)

    def remove(self, conversation: _Conversation) -> None:
        self.conversations.remove(conversation)
        self.size -= sum(record.data.nbytes for record in conversation.records)
        for block in conversation.blocks:
            block.users -= 1
            if not block.users:
                self.size -= self._blocks.pop(block.digest).data.nbytes

    def _fill(self, new: _Conversation, export: Callable[[int], Bytes | None], records: Iterable[SideRecord]) -> bool:
        digest = repr(new.root).encode()
        for index, start in enumerate(range(0, len(new.keys), BLOCK_TOKENS)):
            digest = hashlib.sha256(digest + array("Q", new.keys[start : start + BLOCK_TOKENS]).tobytes()).digest()
            with self._tier.lock:
                if block := self._blocks.get(digest):
                    block.users += 1
            if not block:
                if (data := export(index)) is None or not self._take(data.nbytes, new.age):
                    return False
                block = self._blocks[digest] = _Block(digest, data, users=1)
            new.blocks.append(block)
        for record in records:
            if not self._take(record.data.nbytes, new.age):
                return False
            new.records.append(record)
        return True

    def _take(self, size: int, age: Age) -> bool:
        tier = self._tier
        with tier.lock:
            while self.size + size > self.capacity:
                if not _evict([self], age):
                    return False
            while tier.size + size > tier.capacity:
                if not _evict(tier.caches, age):
                    return False
            self.size += size
            return True

    def _clear(self) -> None:
        with self._tier.lock:
            for each in self.conversations[:]:
                self.remove(each)


def _evict(caches: list[ParkedCache], before: Age) -> bool:
    """Removes the oldest conversation of these caches, if it is older than `before`."""
    older = [(cache, each) for cache in caches for each in cache.conversations if each.age < before]
    if older:
        cache, oldest = min(older, key=lambda pair: pair[1].age)
        cache.remove(oldest)
    return bool(older)
