"""The slots of a model that is not loaded."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from llmsrv.engine.snapshot import SlotState, SlotView
from llmsrv.graph.fingerprint import Fingerprint
from llmsrv.kv.slots import Contents, Slots
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.kv.tenants import Tenant
from llmsrv.runtime.entry import Entry
from llmsrv.runtime.load import slot_count
from llmsrv.system.errors import RequestError, ServerError, StartupError

_UNKNOWN = Fingerprint(bytes(16), bytes(16), 0)  # of a model that has not been loaded since the server started


def check_slot(entry: Entry, number: int) -> None:
    count = slot_count(entry.offer.spec)
    if not 0 <= number < count:
        raise RequestError(f"there is no slot {number}; use 0 to {count - 1}, or raise -np")


def parked_views(entry: Entry, tenant: Tenant) -> list[SlotView]:
    slots, views = _slots_of(entry), []
    for slot in slots.of(tenant.space):
        contents, held = slot.contents, len(slot.contents.keys)
        state: SlotState = "idle" if held else "empty"
        views.append(SlotView(slot.number, state, held, len(contents.history) - held, contents.id, None))
    return views


def erase_parked(entry: Entry, number: int, tenant: Tenant) -> int:
    """Does in the RAM tier and on the disk what `Engine.erase` does. It blocks, and no load may run meanwhile."""
    parked = entry.parked
    with _opened_disk(entry) as disk:
        slots = parked.slots = _slots_of(entry)
        own = slots.of(tenant.space)
        slot = own[number]
        erased, length = list(slot.held()), len(slot.contents.keys)
        slots.fill(slot, Contents())
        slot.erased = True
        kept = [held for each in own for held in each.held()]
        parked.forget(tenant.space, number, erased, kept)
        if disk:
            disk.forget(tenant.space, number, erased, kept, earlier_runs=all(each.erased for each in own))
            disk.forgotten(tenant.space).result()
            parked.disk_marks = disk.slot_marks()  # only now, so that an erase that failed can be sent again
    return length


@contextmanager
def _opened_disk(entry: Entry) -> Iterator[DiskTier | None]:
    spec, parked = entry.offer.spec, entry.parked
    if not spec.cache_disk_path:
        yield None
        return
    try:
        disk = DiskTier(spec.cache_disk_path, spec.cache_disk_size << 20, parked.fingerprint or _UNKNOWN)
    except StartupError as error:
        raise ServerError(f"nothing was erased: {error}") from error
    with closing(disk):
        disk.mark_slots(parked.disk_marks)
        if not parked.fingerprint:
            disk.find_plain_roots()
        yield disk


def _slots_of(entry: Entry) -> Slots:
    """Gives the slots as its next load would have them."""
    parked, count = entry.parked.slots, slot_count(entry.offer.spec)
    if parked and parked.size == count:
        return parked
    slots = Slots(count)
    if parked:
        slots.take_over(parked)
    return slots
