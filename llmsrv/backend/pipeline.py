"""Runners of consecutive ranges of layers, as one runner."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from llmsrv.backend.batch import Batch, Span, StepResult
from llmsrv.backend.protocols import PendingStep, Runner
from llmsrv.graph import CacheKind
from llmsrv.graph.weights import Bytes, Ints


class Stage(NamedTuple):
    runner: Runner
    layers: int
    cell_bytes: Sequence[int]  # its share of the neutral layout, for each kind of cache


def joint_numerics(stages: Sequence[tuple[str, int]]) -> str:
    """From each stage's numerics and layers. A split between like devices changes no bit, so it does not show."""
    runs = [(numerics, sum(layers for _, layers in run)) for numerics, run in groupby(stages, lambda stage: stage[0])]
    return runs[0][0] if len(runs) == 1 else " | ".join(f"{layers} of {numerics}" for numerics, layers in runs)


class Pipeline:
    """A stage has one step at a time. Steps that are started before earlier ones are collected follow them a stage
    behind, so stages that work after `start` returns all work at once, with no thread here.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = tuple(stages)
        self._flying: deque[_Flight] = deque()  # oldest first
        self._failure: Exception | None = None  # one that the caller has not heard of yet

    @property
    def description(self) -> str:
        return ", then ".join(stage.runner.description for stage in self.stages)

    @property
    def numerics(self) -> str:
        return joint_numerics([(stage.runner.numerics, stage.layers) for stage in self.stages])

    def start(self, batch: Batch) -> PendingStep:
        if self._flying and self._flying[-1].stage == 0:
            self._advance()
        # Later stages start after this returns, and by then the caller may have changed its page tables and masks.
        own = replace(
            batch,
            tokens=list(batch.tokens),
            spans=[_with_own_tables(span) for span in batch.spans],
            logits_requests=[
                request if request.allowed is None else request._replace(allowed=request.allowed.copy())
                for request in batch.logits_requests
            ],
            moves=list(batch.moves),
            last_hidden_rows=list(batch.last_hidden_rows),
        )
        flight = _Flight(self, own, self._failure)
        if flight.outcome is None:
            self._flying.append(flight)
        return flight

    def export_kv(self, cells: Ints, kind: CacheKind = CacheKind.FULL) -> Bytes:
        self._land()
        if self._failure:
            raise self._failure  # or undefined cells would be saved
        parts = [stage.runner.export_kv(cells, kind) for stage in self.stages if stage.cell_bytes[kind]]
        return np.concatenate([np.empty((len(cells), 0), np.uint8), *parts], axis=1)

    def import_kv(self, cells: Ints, data: Bytes, kind: CacheKind = CacheKind.FULL) -> None:
        if data.shape != (len(cells), sum(stage.cell_bytes[kind] for stage in self.stages)):
            raise ValueError("the KV data does not match its cells")
        self._land()
        start = 0
        for stage in self.stages:
            if size := stage.cell_bytes[kind]:
                stage.runner.import_kv(cells, np.ascontiguousarray(data[:, start : start + size]), kind)
            start += size

    def release_pages(self, first: int) -> None:
        self._land()
        for stage in self.stages:
            stage.runner.release_pages(first)

    def wait(self, flight: "_Flight") -> StepResult:
        while flight.outcome is None:
            self._advance(until=flight)
        if isinstance(flight.outcome, Exception):
            if flight.outcome is self._failure:
                self._failure = None
            raise flight.outcome
        return flight.outcome

    def _advance(self, until: "_Flight | None" = None) -> None:
        """Moves each step on by one stage, but stops as soon as `until` has its outcome."""
        for flight in list(self._flying):
            try:
                flight.advance()
            except Exception as error:
                self._fail_from(flight, error)
                return
            if flight.outcome is not None:
                self._flying.popleft()
                if flight is until:
                    return

    def _fail_from(self, failed: "_Flight", error: Exception) -> None:
        """Later steps may read what this one should have written, so they fail with it."""
        while (flight := self._flying.pop()) is not failed:
            flight.abandon(error)
        failed.outcome = self._failure = error

    def _land(self) -> None:
        while self._flying:
            self._advance()


def _with_own_tables(span: Span) -> Span:
    return span._replace(pages=list(span.pages), window_pages=span.window_pages and list(span.window_pages))


class _Flight:
    """One step on its way through the stages."""

    def __init__(self, pipeline: Pipeline, batch: Batch, earlier_failure: Exception | None) -> None:
        self.stage = 0
        self.outcome: StepResult | Exception | None = earlier_failure
        self._pipeline = pipeline
        self._batch = batch
        if earlier_failure is None:
            self._pending = self._start()

    def collect(self) -> StepResult:
        return self._pipeline.wait(self)

    def advance(self) -> None:
        result = self._pending.collect()
        self.stage += 1
        if self.stage == len(self._pipeline.stages):
            self.outcome = result
        else:
            self._batch = replace(self._batch, hidden=result.hidden)
            self._pending = self._start()

    def abandon(self, cause: Exception) -> None:
        self.outcome = cause
        with suppress(Exception):  # the first failure is the one to report
            self._pending.collect()

    def _start(self) -> PendingStep:
        stages = self._pipeline.stages
        is_last = self.stage == len(stages) - 1
        return stages[self.stage].runner.start(
            self._batch if is_last else replace(self._batch, logits_requests=(), last_hidden_rows=())
        )
