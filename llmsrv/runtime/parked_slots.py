"""The slots of a model that is not loaded."""

from llmsrv.engine.snapshot import SlotState, SlotView
from llmsrv.kv.slots import Slots
from llmsrv.kv.tenants import Tenant
from llmsrv.runtime.entry import Entry
from llmsrv.runtime.load import slot_count
from llmsrv.system.errors import RequestError


def check_slot(entry: Entry, number: int) -> None:
    if not 0 <= number < (count := slot_count(entry.offer.spec)):
        raise RequestError(f"there is no slot {number}; use 0 to {count - 1}, or raise -np")


def parked_views(entry: Entry, tenant: Tenant) -> list[SlotView]:
    slots, views = _slots_of(entry), []
    for slot in slots.of(tenant.space):
        contents, held = slot.contents, len(slot.contents.keys)
        state: SlotState = "idle" if held else "empty"
        views.append(SlotView(slot.number, state, held, len(contents.history) - held, contents.id, None))
    return views


def _slots_of(entry: Entry) -> Slots:
    """Gives the slots as its next load would have them."""
    parked, count = entry.parked.slots, slot_count(entry.offer.spec)
    if parked and parked.size == count:
        return parked
    slots = Slots(count)
    if parked:
        slots.take_over(parked)
    return slots
