"""The states of recurrent layers. A state cannot be cut back, so copies of it are kept: checkpoints for later requests,
and one before each guessed token in case the guess is wrong.
"""

from collections.abc import Sequence

from llmsrv.backend import PAGE_TOKENS, Move
from llmsrv.graph import CacheKind
from llmsrv.kv.block_table import Lease, pages_for
from llmsrv.kv.pool import Page
from llmsrv.kv.side_pool import Attached
from llmsrv.kv.store.file_format import BLOCK_TOKENS

CHECKPOINT_TOKENS = BLOCK_TOKENS  # so that each entry of the disk tier can end with one


def place_of(position: int) -> tuple[int, int]:
    """The page that a checkpoint at this position is attached to, and how many of its tokens it has taken in."""
    at = (position - 1) // PAGE_TOKENS
    return at, position - at * PAGE_TOKENS


class States(Attached):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._copies = 0
        self._most_for_guesses = max(1, size // 4)  # or guesses would evict every checkpoint

    def checkpoint(self, pages: Sequence[Page], position: int) -> Page | None:
        at, count = place_of(position)
        return self.on(pages[at]).get(count) if position else None

    def resumable(self, pages: Sequence[Page], length: int) -> int:
        for at in reversed(range(pages_for(length))):
            if counts := [count for count in self.on(pages[at]) if at * PAGE_TOKENS + count <= length]:
                return at * PAGE_TOKENS + max(counts)
        return 0

    def begin(self, lease: Lease, pages: Sequence[Page]) -> list[Move]:
        source = self.checkpoint(pages, lease.held) if lease.held else None
        if source:
            self.use(source)
            self.unuse(source, valued=True)
        lease.state, lease.state_at = self.allocate(), lease.held
        return [_copy(source, lease.state)] if source else []

    def allow_guesses(self, lease: Lease, position: int, count: int) -> tuple[int, list[Move]]:
        """Makes room to come back to `count` positions from this one on, or to as many as it can."""
        assert lease.state
        count = max(0, min(count, self.available, self._most_for_guesses - self._copies))
        for each in range(position, position + count):
            self._add_copy(lease, each)
        return count, [_copy(lease.state, lease.copies[position])] if count and position == lease.state_at else []

    def saves(self, lease: Lease, count: int) -> list[tuple[int, int]]:
        """For the span of the next `count` tokens."""
        start, end = lease.state_at, lease.state_at + count
        regular = range(start - start % CHECKPOINT_TOKENS, end, CHECKPOINT_TOKENS)
        for position in (*lease.marks, *regular):
            if start < position < end and position not in lease.copies and self._wants(lease, position):
                self._add_copy(lease, position)
        lease.state_at = end
        return sorted((position - start, copy.number) for position, copy in lease.copies.items() if position > start)

    def advance(self, lease: Lease) -> list[Move]:
        """Turns the copies that are now behind the sequence into checkpoints, or frees them."""
        for position in [each for each in lease.copies if each < lease.held]:
            self._keep(lease, self._take_copy(lease, position), position, wanted=_is_due(lease, position))
        source = lease.state if lease.state_at == lease.held else lease.copies.get(lease.held)
        if not source or not self._wants(lease, lease.held):
            return []
        checkpoint = self.allocate()
        self._keep(lease, checkpoint, lease.held, wanted=True)
        return [_copy(source, checkpoint)]

    def take_back_guesses(self, lease: Lease) -> None:
        if lease.state and lease.state_at != lease.held:
            self.unuse(lease.state)
            lease.state, lease.state_at = self._take_copy(lease, lease.held), lease.held
        for position in list(lease.copies):
            self.unuse(self._take_copy(lease, position))

    def end(self, lease: Lease) -> None:
        """The sequence's own state becomes a checkpoint."""
        self.take_back_guesses(lease)
        if lease.state:
            lease.marks.add(lease.held)
            self._keep(lease, lease.state, lease.held, wanted=lease.held > 0 and not lease.private)
        lease.state = None

    def _wants(self, lease: Lease, position: int) -> bool:
        return _is_due(lease, position) and self.available > 0 and not self.checkpoint(lease.pages, position)

    def _keep(self, lease: Lease, state: Page, position: int, *, wanted: bool) -> None:
        if wanted:
            at, count = place_of(position)
            self.attach(state, lease.pages[at], count)
        self.unuse(state, valued=position in lease.marks)

    def _add_copy(self, lease: Lease, position: int) -> None:
        lease.copies[position] = self.allocate()
        self._copies += 1

    def _take_copy(self, lease: Lease, position: int) -> Page:
        self._copies -= 1
        return lease.copies.pop(position)


def _is_due(lease: Lease, position: int) -> bool:
    """Less than a page is quicker to compute again than to copy."""
    due = position % CHECKPOINT_TOKENS == 0 or position in lease.marks
    return due and position >= PAGE_TOKENS and not lease.private


def _copy(source: Page, target: Page) -> Move:
    return Move(source.number, target.number, 1, kind=CacheKind.STATE)
