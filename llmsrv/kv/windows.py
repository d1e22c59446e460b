"""The pages of layers with a sliding window. A sequence holds only those that its next tokens can see."""

from collections.abc import Sequence

from llmsrv.backend import PAGE_TOKENS, Move
from llmsrv.graph import CacheKind
from llmsrv.kv.block_table import Lease, pages_for
from llmsrv.kv.pool import Page
from llmsrv.kv.side_pool import Attached


class Windows(Attached):
    def __init__(self, size: int, window: int, step_tokens: int) -> None:
        super().__init__(size)
        self.window = window
        self._step_tokens = step_tokens

    def first_seen(self, position: int) -> int:
        """The first page that the token at this position reads."""
        return max(0, position + 1 - self.window) // PAGE_TOKENS

    def twin(self, page: Page) -> tuple[int, Page | None]:
        """How many of a page's tokens these layers have, and where."""
        return next(iter(self.on(page).items()), (0, None))

    def resumable(self, pages: Sequence[Page], length: int) -> int:
        at = pages_for(length) - 1
        while at >= self.first_seen(length):
            if (count := self.twin(pages[at])[0]) < PAGE_TOKENS:
                length = min(length, at * PAGE_TOKENS + count)
            at -= 1
        return length

    def needed(self, pages: Sequence[Page], held: int, length: int) -> int:
        """How many available pages `begin` and `grow` would take."""
        first = self.first_seen(held)
        twins = (self.twin(page)[1] for page in pages[first : held // PAGE_TOKENS])
        return self._end(held, length) - first - sum(bool(twin and twin.users) for twin in twins)

    def begin(self, lease: Lease, pages: Sequence[Page]) -> list[Move]:
        first, (whole, rest) = self.first_seen(lease.held), divmod(lease.held, PAGE_TOKENS)
        lease.window_table = [0] * first
        twins = [twin for page in pages[first:] if (twin := self.twin(page)[1])]
        for twin in twins[: whole - first]:
            self.use(twin)
            self._append(lease, twin)
        if not rest:
            return []
        source = twins[-1].first_cell
        self._append(lease, self.allocate())
        return [Move(source, lease.window[whole].first_cell, rest, kind=CacheKind.WINDOW)]

    def missing(self, lease: Lease, length: int) -> int:
        return 0 if lease.hollow else self._end(lease.held, length) - len(lease.window_table)

    def grow(self, lease: Lease, length: int) -> None:
        for _ in range(self.missing(lease, length)):
            self._append(lease, self.allocate())

    def publish(self, lease: Lease, at: int, count: int) -> None:
        if at in lease.window:
            self.attach(lease.window[at], lease.pages[at], count)

    def slide(self, lease: Lease) -> None:
        first = self.first_seen(lease.held)
        while lease.window and (at := next(iter(lease.window))) < first:
            marked = any(self.first_seen(mark) <= at <= mark // PAGE_TOKENS + 1 for mark in lease.marks)
            self.unuse(lease.window.pop(at), valued=marked)

    def end(self, lease: Lease) -> None:
        for twin in lease.window.values():
            self.unuse(twin, valued=True)
        lease.window, lease.window_table = {}, []

    def _end(self, held: int, length: int) -> int:
        """A long prompt gets pages for one step at a time."""
        return pages_for(min(length, held + self._step_tokens))

    def _append(self, lease: Lease, twin: Page) -> None:
        lease.window[len(lease.window_table)] = twin
        lease.window_table.append(twin.number)

    def _make_way(self, page: Page, count: int) -> bool:
        if self.twin(page)[0] >= count:
            return False
        self.drop(page)
        return True

    def _within(self, count: int, shared: int) -> int:
        return min(count, shared)
