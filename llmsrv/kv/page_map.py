"""Maps who holds which pages, with nothing about what is in them."""

from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from llmsrv.kv.block_table import BlockTable
from llmsrv.kv.cache import KvCache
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
    for number, table in tables.items():
        bit = 1 << number
        for page in table.pages:
            holders[page] = holders.get(page, 0) | bit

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


def _numbers(bits: int) -> tuple[int, ...]:
    numbers = []
    while bits:
        lowest = bits & -bits
        numbers.append(lowest.bit_length() - 1)
        bits ^= lowest
    return tuple(numbers)
