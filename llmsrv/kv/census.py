"""Who holds which pages, with nothing about what is in them."""

from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from llmsrv.kv.cache import KvCache
from llmsrv.kv.lease import Lease
from llmsrv.kv.pool import Page
from llmsrv.kv.slots import Slots

State = Literal["private", "shared", "idle", "free"]


@dataclass(frozen=True)
class Run:
    """Consecutive pages that are alike."""

    first: int
    count: int
    state: State
    slots: tuple[int, ...]  # the busy ones that use it or, for an idle page, those whose conversation has it


def census(cache: KvCache, slots: Slots, leases: dict[int, Lease]) -> list[Run]:
    """`leases` is by slot number."""
    holders: dict[Page, list[int]] = {}
    for slot in slots.all:
        if slot.number in leases:
            pages = leases[slot.number].pages
        else:
            pages = [page for page in cache.index.match(slot.tokens, len(slot.tokens)).pages if not page.users]
        for page in pages:
            holders.setdefault(page, []).append(slot.number)

    def kind(page: Page | None) -> tuple[State, tuple[int, ...]]:
        if page is None:
            return "free", ()
        return "shared" if page.users > 1 else "private" if page.users else "idle", tuple(holders.get(page, ()))

    runs, first = [], 0
    for (state, numbers), group in groupby(cache.pool.pages, kind):
        runs.append(Run(first, len(list(group)), state, numbers))
        first += runs[-1].count
    return runs + [Run(first, cache.pool.size - first, "free", ())] * (first < cache.pool.size)
