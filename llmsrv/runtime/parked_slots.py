"""The slots of a model that is not loaded."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from llmsrv.engine.snapshot import SlotState, SlotView
from llmsrv.graph.fingerprint import Fingerprint
from llmsrv.kv.erasing import check_erasable, erase_slot
from llmsrv.kv.slots import Slots, check_slot
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.kv.tenants import Tenant
from llmsrv.runtime.entry import Entry
from llmsrv.runtime.load import slot_count
from llmsrv.system.errors import ServerError, StartupError

_UNKNOWN = Fingerprint(bytes(16), bytes(16), 0)  # of a model that has not been loaded since the server started


def check_parked_slot(entry: Entry, number: int) -> None:
    check_slot(number, slot_count(entry.offer.spec))


def parked_views(entry: Entry, tenant: Tenant) -> list[SlotView]:
    slots, views = _slots_of(entry), []
    for slot in slots.of(tenant.space):
        contents, held = slot.contents, len(slot.contents.keys)
        state: SlotState = "idle" if held else "empty"
        views.append(SlotView(slot.number, state, held, len(contents.history) - held, contents.id, None))
    return views


def erase_parked(entry: Entry, number: int, tenant: Tenant, conversation: str | None) -> int:
    """Erases a slot from the RAM tier and the disk. It blocks, and no load may run meanwhile."""
    parked = entry.parked
    with _opened_disk(entry) as disk:
        slots = parked.slots = _slots_of(entry)
        slot = slots.of(tenant.space)[number]
        check_erasable(slot, conversation)
        length = erase_slot(slots, slot, [parked], disk)
        if disk:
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
