"""Erases a slot, whether or not its model is loaded."""

from collections.abc import Iterable
from typing import Protocol

from llmsrv.kv.slots import Contents, Held, Slot, Slots
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.system.errors import ConflictError


class Forgetful(Protocol):
    def forget(self, tenant: str, slot: int, erased: list[Held], kept: list[Held]) -> None: ...


def check_erasable(slot: Slot, conversation: str | None) -> None:
    """Refuses an erase that expects a conversation which the slot does not hold."""
    if conversation not in (None, slot.contents.id):
        raise ConflictError(
            f"slot {slot.number} does not hold that conversation, so nothing was erased; "
            "leave out `id_conversation` to erase whatever it holds"
        )


def erase_slot(slots: Slots, slot: Slot, caches: Iterable[Forgetful | None], disk: DiskTier | None) -> int:
    """Empties an idle slot, and forgets all that went through it, but for what its tenant's other slots hold."""
    erased, length = list(slot.held()), len(slot.contents.keys)
    slots.fill(slot, Contents())
    slot.erased, own = True, slots.of(slot.space)
    kept = [held for each in own for held in each.held()]
    for cache in caches:
        if cache is not None:
            cache.forget(slot.space, slot.number, erased, kept)
    if disk:
        disk.forget(slot.space, slot.number, erased, kept, earlier_runs=all(each.erased for each in own))
    return length
