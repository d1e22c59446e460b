"""Page numbers. The lowest free one goes first, so that the pool's memory is touched no further than needed."""

import heapq

from llmsrv.backend import PAGE_TOKENS, Move


class Page:
    """A page's identity, which outlasts a change of its number by defragmentation."""

    __slots__ = ("number", "slots", "users")

    def __init__(self, number: int) -> None:
        self.number = number
        self.users = 0  # running sequences
        self.slots = 0  # a bit for each of its tenant's slots whose requests have used it, for erasing

    @property
    def first_cell(self) -> int:
        return self.number * PAGE_TOKENS


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.taken = 0
        self.pages: list[Page | None] = []  # by number, up to the highest taken one
        self._holes: list[int] = []  # a heap; entries past the end of `pages` are stale

    @property
    def free(self) -> int:
        return self.size - self.taken

    @property
    def fragmentation(self) -> float:
        """Gives the share of free pages below the highest taken one."""
        return 1 - self.taken / len(self.pages) if self.pages else 0.0

    def take(self) -> Page:
        assert self.free, "the caller makes room first"
        return self._place(Page(0))

    def give_back(self, page: Page) -> None:
        self.taken -= 1
        self.pages[page.number] = None
        heapq.heappush(self._holes, page.number)
        while self.pages and self.pages[-1] is None:
            self.pages.pop()

    def compact(self, most: int) -> list[Move]:
        """Renumbers the highest pages into the lowest holes."""
        moves: list[Move] = []
        while len(moves) < most and self.taken < len(self.pages):
            page = self.pages[-1]
            assert page
            source = page.first_cell
            self.give_back(page)
            moves.append(Move(source, self._place(page).first_cell, PAGE_TOKENS))
        return moves

    def _place(self, page: Page) -> Page:
        if self.taken < len(self.pages):
            page.number = heapq.heappop(self._holes)
            self.pages[page.number] = page
        else:
            self._holes.clear()
            page.number = len(self.pages)
            self.pages.append(page)
        self.taken += 1
        return page
