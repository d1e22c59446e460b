"""The step: schedule, run the backend, sample, detokenize. One thread owns all of this, so nothing is locked."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from llmsrv.engine.batching import Drafts, batch_of
from llmsrv.engine.draft_model import DraftModel
from llmsrv.engine.request import Event, Request, Vocabulary
from llmsrv.engine.scheduler import Plan, Scheduler
from llmsrv.engine.sequence import Listener, Sequence
from llmsrv.engine.speculation import Speculator
from llmsrv.engine.stats import Stats
from llmsrv.engine.transfers import Background, Transfers
from llmsrv.errors import NotEnabledError, PromptTooLongError, RequestError, ServerError, UnavailableError
from llmsrv.graph import Batch, PendingStep, Runner, Scores, StepResult
from llmsrv.graph.remote import Presence, Remote, WorkerLostError
from llmsrv.kv.cache import NO_OTHER_POOLS, KvCache, OtherPools
from llmsrv.kv.disk import DiskTier
from llmsrv.kv.slots import Slot, Slots

log = logging.getLogger(__name__)

_MOST_FAILURES = 4
_DEFRAG_PAGES_PER_STEP = 16

Deliveries = list[tuple[Listener, Event]]


@dataclass(frozen=True)
class EngineSettings:
    pages: int
    window: int  # the most tokens in one sequence; they fit the pool
    slots: int
    step_tokens: int = 512
    context_shift: bool = False
    defrag_threshold: float = 0.1  # negative is never
    most_guesses: int = 16  # for one sequence in one step
    looks_up: bool = True  # guesses from the sequence's own tokens
    other_pools: OtherPools = NO_OTHER_POOLS
    can_shift: bool = True  # or else a shift computes the survivors again
    writes_text: bool = True
    encodes: bool = False  # the model reads each input whole, and that may fill the window


class _Flight(NamedTuple):
    step: PendingStep
    plan: Plan
    drafts: Drafts
    started: float
    has_moves: bool


class Engine:
    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary,
        settings: EngineSettings,
        disk: DiskTier | None,
        *,
        deliver: Callable[[Deliveries], None],
        background: Background,
        draft_model: DraftModel | None = None,
    ) -> None:
        """`deliver` gets each step's events together, and must see that each reaches its listener."""
        self.runner = runner
        self.remote = runner if isinstance(runner, Remote) else None
        self.settings = settings
        self.stats = Stats()
        self.cache = KvCache(settings.pages, settings.other_pools)
        self.slots = Slots(settings.slots)
        self.disk = disk
        self.transfers = Transfers(
            runner, self.cache, self.stats, disk, background=background, settle=self._settle, on_loaded=self._on_loaded
        )
        self.scheduler = Scheduler(
            self.cache,
            self.slots,
            settings.step_tokens,
            self.stats,
            self.transfers.load,
            can_shift=settings.can_shift,
            encodes=settings.encodes,
        )
        self.speculator = Speculator(
            self.cache, settings.step_tokens, settings.most_guesses, looks_up=settings.looks_up, model=draft_model
        )
        self.defragmenting = False
        self.vocabulary = vocabulary
        self._deliver = deliver
        self._outbox: Deliveries = []
        self._touched_pages = 0
        self._flights: deque[_Flight] = deque()  # oldest first, and at most one for each stage
        self._landed_at = 0.0

    def prepare(self, request: Request, listener: Listener) -> Sequence:
        """Any thread may call this, and the two checks."""
        self.check(request)
        settings = self.settings
        return Sequence(request, listener, self.vocabulary, settings.window + settings.encodes, settings.context_shift)

    def check(self, request: Request) -> None:
        settings, size = self.settings, len(self.vocabulary.pieces)
        if not request.prompt:
            raise RequestError("the prompt is empty; send at least one token")
        if not settings.writes_text and not request.pooling:
            raise NotEnabledError("this model writes no text; an embedder serves /v1/embeddings, a reranker /v1/rerank")
        if len(request.prompt) >= settings.window + settings.encodes:
            raise PromptTooLongError(len(request.prompt), settings.window)
        check_token_ids(request.prompt, size)
        if request.slot is not None:
            self.check_slot(request.slot)

    def check_slot(self, number: int) -> None:
        if not 0 <= number < self.settings.slots:
            raise RequestError(f"there is no slot {number}; use 0 to {self.settings.slots - 1}, or raise -np")

    def erase(self, slot: Slot) -> int:
        """Empties an idle slot, and forgets as much of its conversation as no other slot holds."""
        tokens, history = slot.tokens, slot.history
        self.slots.fill(slot, [], [], 0)
        self.scheduler.latest.pop(slot, None)
        if model := self.speculator.model:
            model.keep_only(self.scheduler.running)
        for each in (tokens, history):
            keep = self.slots.held_length(each)
            self.cache.forget(each, keep)
            if model:
                model.cache.forget(each, keep)
            if self.disk:
                self.disk.forget(each, keep)
        return len(tokens)

    def cancel(self, sequence: Sequence) -> None:
        if self._remove(sequence):
            log.info("a request was given up after %d tokens", len(sequence.generation.tokens))

    def fail(self, sequence: Sequence, error: Exception) -> None:
        if self._remove(sequence):
            log.info(
                "a request was ended after %d tokens, by %s", len(sequence.generation.tokens), type(error).__name__
            )
            self._outbox.append((sequence.listener, error))

    def abandon(self, error: Exception) -> None:
        """The last resort: forgets all KV, and fails whoever has a slot."""
        self._restart_all()
        if self.speculator.model:
            self.speculator.model.reset()
        for sequence in list(self.scheduler.seated):
            self.fail(sequence, error)

    def step(self) -> bool:
        """Starts a step, collects one, or both. False if there was nothing to do."""
        if self.remote and not self._attend(self.remote):
            self._send()
            return False
        stages = self.remote.stages if self.remote else 1
        started = len(self._flights) < stages and self._start(stages)
        if self._flights and (not started or len(self._flights) >= stages):
            self._collect()
        elif not started:
            self._release_free_tail()
            return False
        return True

    def _attend(self, remote: Remote) -> bool:
        """Whether the workers can take a step. While they cannot, requests keep their slots and wait."""
        presence = remote.poll()
        if presence is not Presence.READY:
            self.stats.failed_steps += bool(self._flights)
            self._restart_all()
            self.scheduler.seat()
        while presence is Presence.OVERDUE and self.scheduler.seated:
            self.fail(self.scheduler.seated[0], UnavailableError(remote.outage or "the workers are away; try again"))
            self.scheduler.seat()
        return presence in (Presence.READY, Presence.FRESH)

    def _start(self, stages: int) -> bool:
        plan = self.scheduler.plan(stages)
        if self.speculator.model:
            self.speculator.model.keep_only(self.scheduler.running)
        drafts = self.speculator.draft(plan)
        self._defragment()
        batch = batch_of(plan, drafts, self.cache)
        self._send()
        if not plan and not batch.moves:
            return False
        started = time.perf_counter()
        try:
            self._flights.append(_Flight(self.runner.start(batch), plan, drafts, started, bool(batch.moves)))
        except Exception as error:
            self._replay(plan, error)
            return True
        for sequence, _ in plan:
            sequence.flying = True
        return True

    def _collect(self) -> None:
        step, plan, drafts, started, has_moves = self._flights.popleft()
        for sequence, _ in plan:
            sequence.flying = False
        try:
            result = step.collect()
        except Exception as error:
            self._replay(plan, error)
            return
        if plan:
            self._record(plan, drafts, started)
            try:
                self._advance(plan, drafts, result)
            except WorkerLostError as error:  # while a block was fetched for the disk tier
                self._replay([], error)
        if has_moves and not self.defragmenting:
            self._release_free_tail()

    def _send(self) -> None:
        """Called just before a step and not as events are made, so that the event loop works while the backend does."""
        if self._outbox:
            self._deliver(self._outbox)
            self._outbox = []

    def _remove(self, sequence: Sequence) -> bool:
        while sequence.flying:
            self._collect()
        return self.scheduler.remove(sequence)

    def _settle(self) -> bool:
        """Does the pending moves, so that pages may be exported or imported. False if that failed and all are lost."""
        moves = self.cache.take_moves()
        return not moves or self._run_moves(Batch(moves=moves))

    def _run_moves(self, batch: Batch) -> bool:
        try:
            self.runner.start(batch).collect()
        except Exception as error:
            self._replay([], error)
            return False
        return True

    def _replay(self, plan: Plan, error: Exception) -> None:
        if not isinstance(error, WorkerLostError):  # which the cluster has reported
            log.error("a step failed (%r); its sequences will be computed again", error)
        self.stats.failed_steps += 1
        self._restart_all()
        for sequence, _ in plan:
            sequence.failures += 1
            if sequence.failures >= _MOST_FAILURES:
                self.fail(sequence, ServerError(f"the backend keeps failing on this request: {error!r}"))

    def _restart_all(self) -> None:
        self._flights.clear()
        self.scheduler.restart_all()

    def _advance(self, plan: Plan, drafts: Drafts, result: StepResult) -> None:
        rows, now = iter(result.scores), time.perf_counter()
        states = iter(() if result.states is None else result.states)
        for sequence, count in plan:
            assert sequence.lease
            if (readout := sequence.readout).unread:
                for _ in readout.within(sequence.computed, count):
                    readout.add_scores(next(rows)) if readout.scores else readout.add_state(next(states))
            self.cache.advance(sequence.lease, sequence.history, count)
            self.transfers.spill(sequence)
            if sequence.request.report_progress and not sequence.first_token_at:
                self._outbox.append((sequence.listener, sequence.progress(now)))
            if sequence.gap:
                continue
            if sequence.first_token_at:
                self.stats.inter_token_time.add(now - sequence.last_token_at)
            else:
                self._record_prompt(sequence, now)
            sequence.last_token_at = now
            if not sequence.samples:
                self._finish(sequence)
            elif guesses := drafts.get(sequence):
                self._verify(sequence, guesses, list(islice(rows, 1 + len(guesses))))
            else:
                self._sample(sequence, next(rows))

    def _verify(self, sequence: Sequence, guesses: list[int], rows: list[Scores]) -> None:
        sequence.drafted += len(guesses)
        self.stats.drafted_tokens += len(guesses)
        self._sample(sequence, rows[0])
        for ahead, guess in enumerate(guesses, 1):
            if not sequence.lease or sequence.history[-1] != guess:
                break
            sequence.accepted += 1
            self.stats.accepted_tokens += 1
            self.stats.inter_token_time.add(0.0)
            self.cache.advance(sequence.lease, sequence.history, 1)
            self.transfers.spill(sequence)
            self._sample(sequence, rows[ahead], ahead)
        if sequence.lease:
            self.cache.take_back_guesses(sequence.lease)

    def _sample(self, sequence: Sequence, scores: Scores, ahead: int = 0) -> None:
        try:
            token = sequence.generation.add(scores, ahead)
        except (RequestError, ServerError) as error:
            self.fail(sequence, error)
            return
        sequence.history.append(token.id)
        sequence.failures = 0
        self.stats.generated_tokens += 1
        if sequence.request.stream:
            self._outbox.append((sequence.listener, token))
        if sequence.generation.reason:
            self._finish(sequence)

    def _on_loaded(self, sequence: Sequence) -> None:
        if not sequence.gap:
            sequence.cached = sequence.held
            self._finish(sequence)
        elif sequence.lease and sequence.lease.hollow:
            sequence.just_loaded = True
            self.scheduler.reseat(sequence)

    def _finish(self, sequence: Sequence) -> None:
        finished = sequence.finished()
        self.stats.longest_context = max(self.stats.longest_context, finished.held_tokens)
        self.scheduler.remove(sequence)
        self._outbox.append((sequence.listener, finished))
        log.info(
            "slot %d: read %d tokens (%d cached) in %.2f s, wrote %d in %.2f s",
            *(finished.slot, finished.prompt_tokens, finished.cached_tokens, finished.prompt_seconds),
            *(len(finished.tokens), finished.generation_seconds),
        )

    def _record(self, plan: Plan, drafts: Drafts, started: float) -> None:
        now = time.perf_counter()
        seconds = now - started
        self.stats.stepped_sequences += len(plan)
        self.stats.backend_seconds += now - max(started, self._landed_at)
        self._landed_at = now
        streams = sum(sequence.gap == 1 for sequence, _ in plan)
        if streams == len(plan):
            self.speculator.observe(streams, sum(map(len, drafts.values())), seconds)
        if not drafts:
            self.scheduler.pacer.observe(streams, sum(count for _, count in plan) - streams, seconds)

    def _record_prompt(self, sequence: Sequence, now: float) -> None:
        sequence.first_token_at = now
        self.stats.first_token_time.add(now - sequence.arrived_at)
        self.stats.cached_tokens += sequence.cached
        self.stats.prompt_tokens += len(sequence.history) - sequence.cached
        self.stats.prompt_seconds += sequence.first_token_at - sequence.started_at

    def _defragment(self) -> None:
        self._touched_pages = max(self._touched_pages, len(self.cache.pool.pages))
        if self.defragmenting or 0 <= self.settings.defrag_threshold < self.cache.pool.fragmentation:
            self.stats.pages_moved += self.cache.defragment(_DEFRAG_PAGES_PER_STEP)
            self.defragmenting = self.cache.pool.fragmentation > 0

    def _release_free_tail(self) -> None:
        top = len(self.cache.pool.pages)
        if top < self._touched_pages:
            self.runner.release_pages(top)
            self._touched_pages = top


def check_token_ids(tokens: list[int], vocabulary_size: int) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocabulary_size:
            raise RequestError(f"{token} is not a token of this model, whose ids run from 0 to {vocabulary_size - 1}")
