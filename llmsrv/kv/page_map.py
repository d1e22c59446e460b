"""Maps who holds which pages, with nothing about what is in them."""

from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from llmsrv.kv.block_table import BlockTable
from llmsrv.kv.cache import KvCache
from llmsrv.kv.index import common_length
from llmsrv.kv.pool import Page
from llmsrv.kv.slots import Held, Slot

PageState = Literal["private", "shared", "idle", "free"]


@dataclass(frozen=True)
class Run:
    """Consecutive pages that are alike."""

    first: int
    count: int
    state: PageState
    slots: tuple[int, ...]  # the busy ones that use it or, for an idle page, those whose conversation has it


@dataclass(frozen=True)
class PageMap:
    runs: list[Run]
    fragmentation: float


def map_pages(cache: KvCache, slots: list[Slot], tables: dict[int, BlockTable]) -> PageMap:
    """Maps the pool, naming only one tenant's slots. `tables` is by their numbers."""
    idle = [Held(slot.number, slot.contents.root, slot.contents.keys) for slot in slots if slot.number not in tables]
    holders = {page: hold.slots for page, hold in cache.index.holds(idle).items() if not page.users}
    holders |= _users(tables)

    def kind(page: Page | None) -> tuple[PageState, int]:
        if page is None:
            return "free", 0
        return "shared" if page.users > 1 else "private" if page.users else "idle", holders.get(page, 0)

    runs, first = [], 0
    for (state, bits), group in groupby(cache.pool.pages, kind):
        runs.append(Run(first, len(list(group)), state, _numbers(bits)))
        first += runs[-1].count
    if first < cache.pool.size:
        runs.append(Run(first, cache.pool.size - first, "free", ()))
    return PageMap(runs, cache.pool.fragmentation)


def _users(tables: dict[int, BlockTable]) -> dict[Page, int]:
    """Gives a bit for each slot that uses a page. It walks a prefix that many tables share only once."""
    users: dict[Page, int] = {}
    before: dict[Page, Page] = {}  # each after the page before it
    walked: list[int] = []
    for number, table in sorted(tables.items(), key=lambda item: item[1].page_numbers):
        new = table.pages[max(0, common_length(walked, table.page_numbers) - 1) :]
        before.update(zip(new[1:], new, strict=False))
        if new:
            users[new[-1]] = users.get(new[-1], 0) | 1 << number
        walked = table.page_numbers
    for page, earlier in reversed(before.items()):
        users[earlier] = users.get(earlier, 0) | users[page]
    return users


def _numbers(bits: int) -> tuple[int, ...]:
    numbers = []
    while bits:
        lowest = bits & -bits
        numbers.append(lowest.bit_length() - 1)
        bits ^= lowest
    return tuple(numbers)
