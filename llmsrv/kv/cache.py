"""Lends pages to running sequences, and keeps what they computed until the room is needed.

A page is free, in use, or idle: computed and findable, but evictable. The pages that a sequence has in the index
are always a path from its root, so a page is never idle while one that follows from it is in use.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from llmsrv.graph import PAGE_TOKENS, Move
from llmsrv.kv.index import Match, PrefixIndex
from llmsrv.kv.pool import Page, PagePool


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(slots=True, eq=False)
class Lease:
    """One running sequence's pages."""

    pages: list[Page] = field(default_factory=list)
    table: list[int] = field(default_factory=list)  # their numbers, for the backend
    held: int = 0  # positions whose KV is there, or will be once the pending moves are done
    indexed: int = 0  # leading pages that are in the index
    shifted: bool = False  # its KV saw tokens that are gone, so no one else may reuse it
    loading: bool = False  # its next positions are on their way from disk


class KvCache:
    def __init__(self, pages: int) -> None:
        self.pool = PagePool(pages)
        self.index = PrefixIndex()
        self._idle: OrderedDict[Page, None] = OrderedDict()  # least recently used first
        self._leases: set[Lease] = set()
        self._moves: list[Move] = []

    @property
    def idle_pages(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.pool.free + len(self._idle)

    def take_moves(self) -> list[Move]:
        """The backend must do these before it next reads or writes any page."""
        moves, self._moves = self._moves, []
        return moves

    def lease(self, match: Match, length: int, spare: int = 0) -> Lease | None:
        """Room for `length` positions that start with the match, if that leaves `spare` pages available."""
        whole = match.pages[: match.length // PAGE_TOKENS]
        if pages_for(length) - sum(page.users > 0 for page in whole) + spare > self.available:
            return None
        lease = Lease(list(whole), [page.number for page in whole], match.length, len(whole))
        for page in whole:
            self._use(page)
        self._leases.add(lease)
        # The source may be evicted right here, but moves run in order and before any write, so it is still whole.
        sources = [page.first_cell for page in match.pages[len(whole) :]]
        self.grow(lease, length)
        self._moves += [Move(cell, lease.pages[len(whole)].first_cell, match.length % PAGE_TOKENS) for cell in sources]
        return lease

    def grow(self, lease: Lease, length: int) -> bool:
        missing = pages_for(length) - len(lease.pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            lease.pages.append(self._allocate())
            lease.table.append(lease.pages[-1].number)
        return True

    def advance(self, lease: Lease, tokens: Sequence[int], count: int) -> None:
        """Records `count` more computed positions, and offers each page that is now full to other sequences."""
        lease.held += count
        while not lease.shifted and lease.indexed < lease.held // PAGE_TOKENS:
            self._publish(lease, tokens, PAGE_TOKENS)

    def release(self, lease: Lease, tokens: Sequence[int]) -> None:
        if not lease.shifted and lease.held % PAGE_TOKENS:
            self._publish(lease, tokens, lease.held % PAGE_TOKENS)
        self._leases.remove(lease)
        self._unuse_all(lease.pages)

    def shift(self, lease: Lease, keep: int, discard: int) -> bool:
        """Drops `discard` positions after the first `keep`. False if pages shared with others leave no room."""
        old, held = lease.pages, lease.held - discard
        changed = range(keep // PAGE_TOKENS, pages_for(held))
        shared = sum(old[at].users > 1 for at in changed)
        if shared > self.available:
            return False
        new = old[: changed.stop]
        for at in changed:
            # Shared pages come first, so they get the room. Copying the others too keeps them in the cache.
            if old[at] in self.index and self.available:
                new[at] = self._allocate()
            elif old[at] in self.index:
                self._discard(self.index.remove(old[at]))
        if changed and new[changed.start] is not old[changed.start]:
            self._moves += _moves(old, new, changed.start * PAGE_TOKENS, keep, 0)
        self._moves += _moves(old, new, keep, held, discard)
        kept = set(new)
        self._unuse_all([page for page in old if page not in kept])
        lease.pages, lease.table = new, [page.number for page in new]
        lease.held, lease.indexed, lease.shifted = held, min(lease.indexed, changed.start), True
        return True

    def forget(self, tokens: Sequence[int], keep: int) -> None:
        """Removes every trace of these tokens past the first `keep`, which others still hold."""
        at = keep // PAGE_TOKENS
        while (match := self.index.match(tokens, len(tokens))).length > keep:
            page = match.pages[at]
            removed = self.index.remove(page)
            if part := tuple(tokens[at * PAGE_TOKENS : keep]):
                standing, replaced = self.index.insert(match.pages[at - 1] if at else None, part, page)
                removed = [each for each in removed if each is not standing] + replaced
            self._discard(removed)

    def defragment(self, most: int) -> int:
        """Moves up to `most` pages down, and returns how many."""
        moves = self.pool.compact(most)
        self._moves += moves
        for lease in self._leases if moves else ():
            lease.table = [page.number for page in lease.pages]
        return len(moves)

    def reset(self) -> None:
        """Every page is undefined, and every lease void."""
        self.pool, self.index = PagePool(self.pool.size), PrefixIndex()
        self._idle.clear()
        self._leases.clear()
        self._moves.clear()

    def _publish(self, lease: Lease, tokens: Sequence[int], count: int) -> None:
        at, start = lease.indexed, lease.indexed * PAGE_TOKENS
        own, after = lease.pages[at], lease.pages[at - 1] if at else None
        standing, replaced = self.index.insert(after, tuple(tokens[start : start + count]), own)
        self._discard(replaced)
        if standing is not own:  # the same tokens give the same KV, so one copy serves both
            self._use(standing)
            self._unuse_all([own])
            lease.pages[at], lease.table[at] = standing, standing.number
        lease.indexed += 1

    def _allocate(self) -> Page:
        if not self.pool.free:
            self._discard(self.index.remove(next(iter(self._idle))))
        page = self.pool.take()
        page.users = 1
        return page

    def _use(self, page: Page) -> None:
        self._idle.pop(page, None)
        page.users += 1

    def _unuse_all(self, pages: list[Page]) -> None:
        for page in reversed(pages):  # so that a conversation is evicted from its end
            page.users -= 1
            if page.users:
                continue
            if page in self.index:
                self._idle[page] = None
            else:
                self.pool.give_back(page)

    def _discard(self, unindexed: Iterable[Page]) -> None:
        for page in unindexed:
            if not page.users:
                del self._idle[page]
                self.pool.give_back(page)


def _moves(old: list[Page], new: list[Page], start: int, stop: int, distance: int) -> Iterator[Move]:
    """Fills positions start to stop of `new` from `distance` further on in `old`, in runs that cross no page."""
    while start < stop:
        (source, source_offset), (target, target_offset) = (divmod(at, PAGE_TOKENS) for at in (start + distance, start))
        length = min(stop - start, PAGE_TOKENS - max(source_offset, target_offset))
        yield Move(old[source].first_cell + source_offset, new[target].first_cell + target_offset, length, -distance)
        start += length
