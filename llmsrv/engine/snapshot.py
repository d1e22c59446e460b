"""Describes the engine in plain data, for monitors.

Any thread may take a snapshot. It is read without a lock, so it comes at once even during a long step, and its parts
may be a step apart.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Literal, NamedTuple

from llmsrv.backend.remote import WorkerStatus
from llmsrv.engine.sequence import Sequence, Status, Summary
from llmsrv.engine.stats import Stats
from llmsrv.engine.step_loop import Engine
from llmsrv.kv.page_map import PageMap, map_pages
from llmsrv.kv.slots import Slot
from llmsrv.kv.tenants import Tenant

# "busy" is with another tenant's request.
SlotState = Literal["decode", "prefill", "waiting", "busy", "idle", "empty"]


class SlotView(NamedTuple):
    """A slot as one tenant sees it. Of another tenant's use it learns only whether the slot is busy or idle."""

    number: int
    state: SlotState
    tokens: int
    dropped: int
    conversation: str | None
    request: Summary | None  # the tenant's own: the one that it has, or last had

    @property
    def is_processing(self) -> bool:
        return self.state not in ("idle", "empty")


@dataclass(frozen=True)
class Snapshot:
    """The totals and levels, which are the same for every tenant."""

    stats: Stats
    busy_slots: int
    queued: int
    pages: int
    idle_pages: int
    free_pages: int
    disk_bytes: int
    workers: list[WorkerStatus]


def take_snapshot(engine: Engine) -> Snapshot:
    return Snapshot(
        stats=deepcopy(engine.stats),
        busy_slots=engine.slots.size - engine.slots.idle,
        queued=engine.scheduler.queue.size,
        pages=engine.settings.pages,
        idle_pages=engine.cache.idle_pages,
        free_pages=engine.cache.pool.free,
        disk_bytes=engine.disk.size if engine.disk else 0,
        workers=take_workers(engine),
    )


def take_workers(engine: Engine) -> list[WorkerStatus]:
    return engine.remote.workers() if engine.remote else []


def take_page_map(engine: Engine, tenant: Tenant) -> PageMap:
    """Maps the pool. This walks the prefix index, so only the engine's thread may call it."""
    own = [each for each in engine.scheduler.running if each.root.tenant == tenant.space]
    tables = {each.slot.number: each.block_table for each in own if each.slot and each.block_table}
    return map_pages(engine.cache, engine.slots.of(tenant.space), tables)


def take_slot_views(engine: Engine, tenant: Tenant) -> list[SlotView]:
    views = [_own_view(slot, engine.scheduler.latest.get(slot)) for slot in engine.slots.of(tenant.space)]
    others = [slots for space, slots in list(engine.slots.spaces.items()) if space != tenant.space]
    if not others:
        return views
    for view in views:
        if view.state == "empty" and any(slots[view.number].contents.keys for slots in others):
            views[view.number] = view._replace(state="idle")
    for number in _busy_with_others(views, others):
        views[number] = views[number]._replace(state="busy")
    return views


def _busy_with_others(views: list[SlotView], others: list[list[Slot]]) -> Iterator[int]:
    """Yields the slots to show as busy. Where two tenants run under one number, one shows in another slot."""
    free = {view.number: None for view in views if not view.is_processing}
    displaced = 0
    for number in (slot.number for slots in others for slot in slots if slot.running):
        if number in free:
            del free[number]
            yield number
        else:
            displaced += 1
    yield from list(free)[:displaced]


def _own_view(slot: Slot, latest: Sequence | Summary | None) -> SlotView:
    if isinstance(latest, Sequence):
        state: SlotState = "waiting" if latest.status is Status.WAITING else "prefill" if latest.gap > 1 else "decode"
        return SlotView(slot.number, state, latest.held, latest.dropped, latest.conversation or None, latest.summary())
    contents = slot.contents
    held = len(contents.keys)
    return SlotView(slot.number, "idle" if held else "empty", held, len(contents.history) - held, contents.id, latest)
