"""Decides who computes what in the next step. It touches no device and no socket.

A sequence is queued until it has a slot, seated until it has pages, and then running. Preemption takes it back to
seated, and it resumes by computing its history again.
"""

import time
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from llmsrv.engine.pacing import Pacer
from llmsrv.engine.sequence import Sequence
from llmsrv.engine.stats import Stats
from llmsrv.graph import PAGE_TOKENS
from llmsrv.kv.cache import KvCache
from llmsrv.kv.index import common_length
from llmsrv.kv.slots import Slot, Slots

_SUSPECT_FAILURES = 2
# A chat's next turn parts from this one within the prompt's last tokens, where the template opens the reply.
_REPLY_OPENER_TOKENS = 8
_by_age = attrgetter("id")

Plan = list[tuple[Sequence, int]]  # how many tokens each computes


@dataclass(frozen=True, eq=False)
class SlotTask:
    """Work on a slot, which waits its turn like a request for that slot."""

    slot: int
    run: Callable[[Slot], None]


class Scheduler:
    def __init__(
        self,
        cache: KvCache,
        slots: Slots,
        step_tokens: int,
        stats: Stats,
        on_admit: Callable[[Sequence], None],
        *,
        can_shift: bool = True,
        encodes: bool = False,
    ) -> None:
        self._can_shift = can_shift
        self._encodes = encodes
        self._on_admit = on_admit
        self._cache = cache
        self._slots = slots
        self._step_tokens = step_tokens
        self._stats = stats
        self.pacer = Pacer()
        self.queued: dict[Sequence | SlotTask, None] = {}
        self.seated: list[Sequence] = []  # oldest first
        self.running: list[Sequence] = []  # oldest first
        self.latest: dict[Slot, Sequence] = {}  # the request that each slot has or last had
        self._seating_due = False

    def enqueue(self, work: Sequence | SlotTask) -> None:
        self.queued[work] = None
        self._seating_due = True

    def remove(self, sequence: Sequence) -> bool:
        """Ends a sequence wherever it is. False if it had ended already."""
        slot = sequence.slot
        if slot is None:
            return self.queued.pop(sequence, False) is None
        # Computing a prompt with no reply is how a slot is restored, and that happens whole or not at all.
        if sequence.lease and (sequence.samples or not sequence.gap):
            history = sequence.history[: sequence.computed]
            tokens = sequence.context() if sequence.dropped else history
            self._slots.fill(slot, tokens, history, len(sequence.request.prompt))
        if sequence.lease:
            self._stop_running(sequence)
        else:
            self.seated.remove(sequence)
        self._slots.vacate(slot)
        sequence.slot, self._seating_due = None, True
        return True

    def reseat(self, sequence: Sequence) -> None:
        """It gives up its pages, and goes on later from what the cache then has."""
        self._stop_running(sequence)
        insort(self.seated, sequence, key=_by_age)

    def restart_all(self) -> None:
        """After a failed step no page can be trusted, so everyone replays."""
        self._cache.reset()
        for sequence in self.running:
            sequence.lease, sequence.dropped, sequence.flying = None, 0, False
        self.seated, self.running = sorted(self.seated + self.running, key=_by_age), []

    def plan(self, stages: int = 1) -> Plan:
        """Empty only if there is nothing to do but wait for the disk, or for a step in flight.

        With several stages, a step takes its share of the sequences, and leaves the rest to the steps that follow it.
        """
        if self._seating_due:
            self.seat()
        stalled = []
        for sequence in list(self.running):
            lease = sequence.lease
            needed = len(sequence.history) - sequence.dropped
            if lease and (needed > len(lease.table) * PAGE_TOKENS or needed > sequence.capacity or self._cache.windows):
                stalled += [] if sequence.flying or self._make_room(sequence) else [sequence]
        if self.seated and not stalled:
            self._admit()
        ready = [each for each in self.running if each.lease and not (each.lease.loading or each.flying)]
        if stages > 1 or stalled:
            ready = self._share_of_stage([each for each in ready if each not in stalled], stages)
        plan = self._share_tokens(ready)
        self._stats.steps += bool(plan)
        for sequence, _ in plan:
            if not sequence.last_step:
                sequence.cached = sequence.held
            sequence.last_step = self._stats.steps
        return plan

    def seat(self) -> None:
        self._seating_due = False
        placed = []
        for work in self.queued:
            if not self._slots.idle:
                break
            if isinstance(work, SlotTask):
                slot = self._slots.all[work.slot]
            elif work.request.slot is None:
                slot = self._slots.choose(work.history)
            else:
                slot = self._slots.all[work.request.slot]
            if slot.running is not None:
                continue
            placed.append(work)
            if isinstance(work, SlotTask):
                work.run(slot)
            else:
                work.slot, self.latest[slot] = slot, work
                self._slots.occupy(slot, work.history)
                insort(self.seated, work, key=_by_age)
        for work in placed:
            del self.queued[work]

    def _admit(self) -> None:
        """In order of age: one that does not fit holds up those behind it, so that it is never starved."""
        for sequence in list(self.seated):
            if sequence.awaits and sequence.awaits[0].lease and sequence.awaits[0].computed < sequence.awaits[1]:
                continue
            found = self._cache.index.match(sequence.history, sequence.reusable)
            match = self._cache.resumable(found)
            last_mark = len(sequence.request.prompt) - _REPLY_OPENER_TOKENS
            sequence.awaits = self._prefix_in_progress(sequence, match.length)
            if sequence.awaits:
                other, shared = sequence.awaits
                assert other.lease
                other.lease.marks.add(min(shared, last_mark))
                continue
            # A page to spare for each of the others, or the newcomer would be preempted at once.
            lease = self._cache.lease(match, min(len(sequence.history), sequence.capacity), spare=len(self.running))
            if lease is None:
                return
            lease.private = self._encodes
            lease.marks = {last_mark, min(last_mark, found.length - found.length % PAGE_TOKENS)}
            sequence.lease = lease
            if not sequence.started_at:
                sequence.started_at = time.perf_counter()
                self._stats.queue_time.add(sequence.started_at - sequence.arrived_at)
            self.seated.remove(sequence)
            insort(self.running, sequence, key=_by_age)
            self._on_admit(sequence)

    def _prefix_in_progress(self, sequence: Sequence, found: int) -> tuple[Sequence, int] | None:
        page_end = (found // PAGE_TOKENS + 1) * PAGE_TOKENS
        for other in self.running if page_end <= sequence.reusable and not self._encodes else ():
            # A window or a state may be there only once the other has reached the end of what they share.
            ahead = other.computed >= page_end and not (self._cache.attached and other.gap > 1)
            if not ahead and page_end <= len(other.history) and not other.dropped:
                shared = min(sequence.reusable, common_length(sequence.history, other.history))
                if (end := shared - shared % PAGE_TOKENS) > max(found, other.computed):
                    return other, end
        return None

    def _make_room(self, sequence: Sequence) -> bool:
        """Shifts a full context, and finds pages for the gap. Whoever is newest gives way, perhaps itself.

        False if that one is in flight, and has to be waited for.
        """
        while lease := sequence.lease:
            if lease.held == sequence.capacity:
                if not self._can_shift:
                    sequence.lease = self._cache.start_over(lease, sequence.history)
                if not self._can_shift or self._cache.shift(lease, sequence.keep, sequence.discard):
                    sequence.dropped += sequence.discard
                    self._stats.shifts += 1
                    continue
            elif self._cache.grow(lease, min(len(sequence.history) - sequence.dropped, sequence.capacity)):
                break
            # Shifted sequences go last, since they must replay everything they ever dropped.
            victim = max(self.running, key=lambda each: (len(each.history) <= each.capacity, each.id))
            if victim.flying:
                return False
            self.reseat(victim)
            self._stats.preemptions += 1
        return True

    def _stop_running(self, sequence: Sequence) -> None:
        assert sequence.lease
        self._cache.release(sequence.lease, sequence.history)
        sequence.lease, sequence.dropped = None, 0
        self.running.remove(sequence)

    def _share_of_stage(self, ready: list[Sequence], stages: int) -> list[Sequence]:
        """Of the streams and of the prompts apart, or a crowd of new prompts would hold up every stream."""
        chosen: list[Sequence] = []
        for streams in (True, False):
            longest_waiting = sorted(
                (each for each in ready if (each.gap == 1) == streams), key=attrgetter("last_step")
            )
            chosen += longest_waiting[: -(-sum((each.gap == 1) == streams for each in self.running) // stages)]
        return sorted(chosen, key=_by_age)

    def _share_tokens(self, ready: list[Sequence]) -> Plan:
        budget = self._step_tokens
        # One that was in several failed steps runs alone, so that it cannot fail the others.
        suspect = next((each for each in ready if each.failures >= _SUSPECT_FAILURES), None)
        if self._encodes:
            return _whole_inputs([suspect] if suspect else ready, budget)
        if suspect:
            return [(suspect, min(budget, suspect.most_tokens))]
        streams = [each for each in ready if each.gap == 1]
        if len(streams) >= budget:
            return [(each, 1) for each in sorted(ready, key=attrgetter("last_step"))[:budget]]
        plan = [(each, 1) for each in streams]
        if len(streams) == len(ready):
            return plan

        budget -= len(streams)
        if any(each.gap == 1 and each.generation.tokens for each in self.running):
            budget = min(budget, self.pacer.allowance(len(streams)))
        # Short prompts overtake long ones, but half of each step is the oldest one's.
        prompts = [each for each in ready if each.gap > 1]
        shares = {prompts[0]: min(prompts[0].most_tokens, -(-budget // 2))}
        budget -= shares[prompts[0]]
        for sequence in sorted(prompts, key=attrgetter("gap")):
            if extra := min(budget, sequence.most_tokens - shares.get(sequence, 0)):
                shares[sequence] = shares.get(sequence, 0) + extra
                budget -= extra
        return plan + list(shares.items())


def _whole_inputs(ready: list[Sequence], budget: int) -> Plan:
    """An encoder's tokens see those after them, so no input is cut, even if it is longer than a step."""
    plan: Plan = []
    for sequence in ready:
        if not plan or sequence.gap <= budget:
            plan.append((sequence, sequence.gap))
            budget -= sequence.gap
    return plan
