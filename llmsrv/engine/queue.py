"""The work that waits for a slot."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from llmsrv.engine.fairness import Line
from llmsrv.engine.sequence import Sequence
from llmsrv.engine.ticket import Ticket
from llmsrv.kv.slots import Slot, Slots


@dataclass(frozen=True, eq=False)
class SlotTask:
    """Work on one tenant's slot, which waits its turn like a request for that slot."""

    slot: int
    run: Callable[[Slot], None]
    space: str = ""


Work = Sequence | SlotTask


class Queue:
    """Holds waiting work. Work that names a slot keeps its order, so a save holds what the request before it left."""

    def __init__(self, slots: Slots) -> None:
        self.size = 0
        self.by_slot: dict[Slot, deque[Work]] = {}
        self._by_ticket: dict[Ticket, Line] = {}  # of sequences that take any slot
        self._slots = slots

    def slot_of(self, work: Work) -> Slot | None:
        if isinstance(work, SlotTask):
            return self._slots.of(work.space)[work.slot]
        return None if work.request.slot is None else self._slots.of(work.root.tenant)[work.request.slot]

    def add(self, work: Work, *, first: bool = False) -> None:
        self.size += 1
        if slot := self.slot_of(work):
            pinned = self.by_slot.setdefault(slot, deque())
            pinned.insert(0 if first else len(pinned), work)
        else:
            assert isinstance(work, Sequence)
            line = self._by_ticket.setdefault(work.ticket, deque())
            line.insert(0 if first else len(line), work)

    def remove(self, work: Work) -> bool:
        """Takes work out, and returns False if it was not waiting."""
        if slot := self.slot_of(work):
            if work not in self.by_slot.get(slot, ()):
                return False
            self.by_slot[slot].remove(work)
            if not self.by_slot[slot]:
                del self.by_slot[slot]
        else:
            assert isinstance(work, Sequence)
            if work not in self._by_ticket.get(work.ticket, ()):
                return False
            self._by_ticket[work.ticket].remove(work)
            if not self._by_ticket[work.ticket]:
                del self._by_ticket[work.ticket]
        self.size -= 1
        return True

    def due_tasks(self) -> Iterator[tuple[SlotTask, Slot]]:
        """Takes out each task whose slot is idle, with nothing before it."""
        for slot, waiting in list(self.by_slot.items()):
            while slot.running is None and waiting and isinstance(task := waiting[0], SlotTask):
                self.remove(task)
                yield task, slot

    def has_task_first(self, slot: Slot) -> bool:
        return slot in self.by_slot and isinstance(self.by_slot[slot][0], SlotTask)

    def lines(self) -> list[Line]:
        """Lists the sequences that may be next. `remove` shortens a ticket's line, but not a slot's line of one."""
        heads = (waiting[0] for waiting in self.by_slot.values())
        return [*self._by_ticket.values(), *(deque([head]) for head in heads if isinstance(head, Sequence))]
