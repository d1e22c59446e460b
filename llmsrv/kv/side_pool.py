"""A pool for a kind of cache that does not last as long as its tokens do.

What a sequence lets go of stays attached to the full layers' page of the same tokens, so that the index finds it,
until the room is needed. What lies near a resume point goes last.
"""

from collections import OrderedDict

from llmsrv.backend import PAGE_TOKENS
from llmsrv.kv.pool import Page, PagePool


class SidePool:
    def __init__(self, size: int) -> None:
        self.pool = PagePool(size)
        self.evict_last: set[Page] = set()
        self._on: dict[Page, dict[int, Page]] = {}  # by how many of the page's tokens each has taken in
        self._homes: dict[Page, tuple[Page, int]] = {}
        # Idle items, least recently used first: those that go first, and those in `evict_last`.
        self._idle: OrderedDict[Page, None] = OrderedDict()
        self._idle_last: OrderedDict[Page, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.pool.free + len(self._idle) + len(self._idle_last)

    def on(self, page: Page) -> dict[int, Page]:
        return self._on.get(page, {})

    def allocate(self) -> Page:
        if not self.pool.free:
            self.detach(next(iter(self._idle or self._idle_last)))
        item = self.pool.take()
        item.users = 1
        return item

    def use(self, item: Page) -> None:
        self._idle_list(item).pop(item, None)
        item.users += 1

    def unuse(self, item: Page, *, evict_last: bool = False) -> None:
        item.users -= 1
        if item not in self._homes:
            if not item.users:
                self.pool.give_back(item)
            return
        if evict_last:
            self.evict_last.add(item)
        if not item.users:
            self._idle_list(item)[item] = None

    def attach(self, item: Page, page: Page, count: int) -> None:
        """Attaches an item that is in use to a page, unless that has as much already. It loses any earlier home."""
        assert item.users and 0 < count <= PAGE_TOKENS
        self.detach(item)
        if self._make_way(page, count):
            self._on.setdefault(page, {})[count] = item
            self._homes[item] = page, count

    def detach(self, item: Page) -> None:
        if item not in self._homes:
            return
        page, count = self._homes.pop(item)
        del self._on[page][count]
        if not self._on[page]:
            del self._on[page]
        if not item.users:
            del self._idle_list(item)[item]
            self.pool.give_back(item)
        self.evict_last.discard(item)

    def drop(self, page: Page) -> None:
        for item in list(self.on(page).values()):
            self.detach(item)

    def hand_over(self, old: Page, new: Page, shared: int) -> None:
        """Moves what is attached to one page to another, or the same, that agrees in its first `shared` tokens."""
        for count, item in list(self.on(old).items()):
            if old is new and count <= shared:
                continue
            if kept := self._within(count, shared):
                evict_last = item in self.evict_last
                self.use(item)
                self.attach(item, new, kept)
                self.unuse(item, evict_last=evict_last)
            else:
                self.detach(item)

    def _idle_list(self, item: Page) -> OrderedDict[Page, None]:
        return self._idle_last if item in self.evict_last else self._idle

    def _make_way(self, page: Page, count: int) -> bool:
        return count not in self.on(page)

    def _within(self, count: int, shared: int) -> int:
        """Counts the tokens that an item stands for if only `shared` of its `count` are left; 0 if it is of no use."""
        return count if count <= shared else 0
