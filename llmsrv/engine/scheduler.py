"""Decides who computes what in the next step. It touches no device and no socket.

A sequence is queued until it has a slot, seated until it has pages, and then running. Preemption takes it back to
seated, or to the queue if another needs its slot, and it resumes from what the cache still has of its history.
"""

import time
from bisect import insort
from collections import deque
from collections.abc import Callable
from operator import attrgetter

from llmsrv.backend import PAGE_TOKENS
from llmsrv.engine.fairness import Line, Shares
from llmsrv.engine.queue import Queue, SlotTask, Work
from llmsrv.engine.sequence import Sequence, Summary
from llmsrv.engine.stats import Stats
from llmsrv.engine.step_budget import Plan, StepBudget
from llmsrv.engine.ticket import Ticket
from llmsrv.kv.block_table import BlockTable
from llmsrv.kv.cache import KvCache
from llmsrv.kv.index import Match, common_length
from llmsrv.kv.slots import Slot, Slots

# A chat's next turn parts from this one within the prompt's last tokens, where the template opens the reply.
_REPLY_OPENER_TOKENS = 8
# Seating and admitting walk each prompt. Past this many tokens, the rest waits for the next step.
_WALKED_TOKENS = 1 << 17
_TASK_SECONDS = 0.02
_by_age = attrgetter("id")


class Scheduler:
    def __init__(
        self,
        cache: KvCache,
        slots: Slots,
        budget: StepBudget,
        stats: Stats,
        *,
        begin: Callable[[Sequence], bool],
        on_admit: Callable[[Sequence], None],
        can_shift: bool = True,
        encodes: bool = False,
    ) -> None:
        """`begin` is asked for a sequence's samplers until it says that they are built."""
        self._can_shift = can_shift
        self._encodes = encodes
        self._begin = begin
        self._on_admit = on_admit
        self._cache = cache
        self._slots = slots
        self._budget = budget
        self._stats = stats
        self.queue = Queue(slots)
        self.waiting: list[Sequence] = []  # oldest first
        self.running: list[Sequence] = []  # oldest first
        self.latest: dict[Slot, Sequence | Summary] = {}  # the request that each slot has, or last had
        self.assignment_due = False
        self.cut_short = False  # the last plan left some seating or admitting for the next
        self._served: dict[str, int] = {}  # each tenant's last turn

    def enqueue(self, work: Work) -> None:
        self.queue.add(work)
        self.assignment_due = True

    def reconsider(self) -> None:
        """Hears that a request was paused or goes on, which changes who may have a slot."""
        self.assignment_due = True

    def withdraw(self, task: SlotTask) -> None:
        self.assignment_due |= self.queue.remove(task)

    def remove(self, sequence: Sequence) -> bool:
        """Ends a sequence wherever it is. False if it had ended already."""
        slot, sequence.stored = sequence.slot, None
        if slot is None:
            was_queued = self.queue.remove(sequence)
            self.assignment_due |= was_queued
            return was_queued
        # Computing a prompt with no reply is how a slot is restored, and that happens whole or not at all.
        if sequence.block_table and (sequence.samples or not sequence.gap):
            self._slots.fill(slot, sequence.contents())
        summary = sequence.summary()
        self._release_slot(sequence)
        self.latest[slot] = summary
        return True

    def return_to_waiting(self, sequence: Sequence) -> None:
        """It gives up its pages, and goes on later from what the cache then has."""
        self._stop_running(sequence)
        insort(self.waiting, sequence, key=_by_age)

    def restart_all(self) -> None:
        """After a failed step no page can be trusted, so everyone replays."""
        self._cache.reset()
        for sequence in self.running:
            sequence.block_table, sequence.dropped, sequence.in_flight = None, 0, False
        self.waiting, self.running = sorted(self.waiting + self.running, key=_by_age), []

    def plan(self, stages: int = 1) -> Plan:
        """Is empty only if it was cut short, or if everyone waits for the disk, a client or a step in flight."""
        self.cut_short = False
        if self.assignment_due:
            self.assign_slots()
        stalled = []
        for sequence in list(self.running):
            table = None if sequence.generation.pending else sequence.block_table
            needed = len(sequence.history) - sequence.dropped
            if table and (
                needed > len(table.page_numbers) * PAGE_TOKENS or needed > sequence.capacity or self._cache.windows
            ):
                stalled += [] if sequence.in_flight or self._make_room(sequence) else [sequence]
        if self.waiting and not stalled:
            self._admit()
        ready = [each for each in self.running if each.is_ready and each not in stalled]
        plan = self._budget.share(ready, self.running, stages)
        self._stats.steps += bool(plan)
        for sequence, _ in plan:
            if not sequence.last_step:
                sequence.cached = sequence.held
            sequence.last_step = self._stats.steps
        return plan

    def assign_slots(self) -> None:
        self.assignment_due = False
        self._run_tasks()
        if not self.queue.size:
            return
        shares, walked = Shares(self.waiting + self.running), 0
        refused: set[tuple[str, int, bool]] = set()  # those who come later in turn have no better claim
        for line in shares.in_turn(self.queue.lines(), self._served):
            sequence, ticket = line[0], line[0].ticket
            named, claim = self.queue.slot_of(sequence), (ticket.tenant.name, ticket.priority, ticket.is_short)
            if claim in refused or (named and named.running):
                continue
            if walked > _WALKED_TOKENS:
                self.assignment_due = self.cut_short = True
                return
            if not self._slots.idle and not self._free_a_slot(ticket, shares):
                refused.add(claim)
                continue
            slot = named or self._slots.choose(sequence.root, sequence.history, self.queue.by_slot)
            if self.queue.has_task_first(slot):  # a save must find what the slot's last request left
                self.assignment_due = self.cut_short = True
                continue
            self.queue.remove(sequence)
            sequence.slot, self.latest[slot] = slot, sequence
            self._slots.occupy(slot, sequence.root, sequence.history)
            insort(self.waiting, sequence, key=_by_age)
            shares.add(sequence)
            self._served[ticket.tenant.name] = ticket.take_turn()
            walked += len(sequence.history)

    def _run_tasks(self) -> None:
        deadline = time.monotonic() + _TASK_SECONDS
        for task, slot in self.queue.due_tasks():
            task.run(slot)
            if time.monotonic() > deadline:
                self.assignment_due = self.cut_short = True
                return

    def _free_a_slot(self, ticket: Ticket, shares: Shares) -> bool:
        victim = shares.victim_for(ticket)
        if victim is None:
            return False
        if victim.in_flight:
            self.assignment_due = True
            return False
        assert victim.slot
        self._stats.preemptions += bool(victim.block_table)
        del self.latest[victim.slot]
        shares.remove(victim)
        self._release_slot(victim)
        victim.lookup = None  # which is large, and only a source of draft tokens
        self.queue.add(victim, first=True)
        return True

    def _release_slot(self, sequence: Sequence) -> None:
        assert sequence.slot
        if sequence.block_table:
            self._stop_running(sequence)
        else:
            self.waiting.remove(sequence)
        self._slots.vacate(sequence.slot)
        sequence.slot, sequence.awaits, self.assignment_due = None, None, True

    def _admit(self) -> None:
        """Gives pages in turn. One that does not fit holds up those behind it, so that it is never starved."""
        lines: dict[Ticket, Line] = {}
        for sequence in self.waiting:
            lines.setdefault(sequence.ticket, deque()).append(sequence)
        shares, walked, held_up = Shares(self.running), 0, False
        for line in shares.in_turn(lines.values(), self._served):
            sequence = line.popleft()
            # A short one will be gone before the long one that the first in line is waiting for.
            if held_up and not (sequence.ticket.is_short and self._runs_long_one()):
                line.clear()
                continue
            if sequence.awaits and _is_computing(*sequence.awaits):
                continue
            if not sequence.begun and not self._begin(sequence):
                continue
            if walked > _WALKED_TOKENS:
                self.cut_short = True
                return
            walked += len(sequence.history)
            held_up |= not self._start_running(sequence, shares)

    def _runs_long_one(self) -> bool:
        return not all(each.ticket.is_short for each in self.running)

    def _start_running(self, sequence: Sequence, shares: Shares) -> bool:
        """Admits a sequence, or lets it wait for a prefix that another is computing. False if it does not fit."""
        found = self._cache.index.match(sequence.history, sequence.reusable, sequence.root)
        match = self._cache.resumable(found)
        last_resume_point = len(sequence.request.prompt) - _REPLY_OPENER_TOKENS
        sequence.awaits = self._prefix_in_progress(sequence, match.length)
        if sequence.awaits:
            other, shared = sequence.awaits
            assert other.block_table
            other.block_table.resume_points.add(min(shared, last_resume_point))
            return True
        if (table := self._allocate(sequence, match)) is None:
            # What it matched may change as the other lets go, so it tries again in the next plan.
            if (victim := shares.victim_for(sequence.ticket)) and not victim.in_flight:
                shares.remove(victim)
                self._preempt(victim)
                self.cut_short = True
            return False
        table.private = self._encodes
        table.resume_points = {last_resume_point, min(last_resume_point, found.length - found.length % PAGE_TOKENS)}
        sequence.block_table = table
        if not sequence.started_at:
            sequence.started_at = time.perf_counter()
            self._stats.queue_time.add(sequence.started_at - sequence.arrived_at)
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_by_age)
        shares.add(sequence)
        self._on_admit(sequence)
        return True

    def _allocate(self, sequence: Sequence, match: Match) -> BlockTable | None:
        assert sequence.slot
        length = min(len(sequence.history), sequence.capacity)
        # A page to spare for each of the others, or the newcomer would be preempted at once.
        return self._cache.allocate(match, length, len(self.running), sequence.root, sequence.slot.number)

    def _prefix_in_progress(self, sequence: Sequence, found: int) -> tuple[Sequence, int] | None:
        page_end = (found // PAGE_TOKENS + 1) * PAGE_TOKENS
        for other in self.running if page_end <= sequence.reusable and not self._encodes else ():
            if other.root != sequence.root or other.ticket.paused:
                continue
            # A window or a state may be there only once the other has reached the end of what they share.
            ahead = other.computed >= page_end and not (self._cache.side_pools and other.gap > 1)
            if not ahead and page_end <= len(other.history) and not other.dropped:
                shared = min(sequence.reusable, common_length(sequence.history, other.history))
                if (end := shared - shared % PAGE_TOKENS) > max(found, other.computed):
                    return other, end
        return None

    def _make_room(self, sequence: Sequence) -> bool:
        """Shifts a full context, and finds pages for the gap. The weakest claim gives way, which may be its own.

        False if that one is in flight, and has to be waited for.
        """
        while table := sequence.block_table:
            if table.held == sequence.capacity:
                if not self._can_shift:
                    sequence.block_table = self._cache.start_over(table, sequence.history)
                if not self._can_shift or self._cache.shift(table, sequence.keep, sequence.discard):
                    sequence.dropped += sequence.discard
                    self._stats.shifts += 1
                    continue
            elif self._cache.grow(table, min(len(sequence.history) - sequence.dropped, sequence.capacity)):
                break
            victim = Shares(self.running).weakest()
            if victim.in_flight:
                return False
            self._preempt(victim)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.return_to_waiting(sequence)
        self._stats.preemptions += 1

    def _stop_running(self, sequence: Sequence) -> None:
        assert sequence.block_table
        self._cache.release(sequence.block_table, sequence.history)
        sequence.block_table, sequence.dropped = None, 0
        self.running.remove(sequence)


def _is_computing(sequence: Sequence, until: int) -> bool:
    return sequence.block_table is not None and sequence.computed < until and not sequence.ticket.paused
