"""Joins stages, which hold consecutive ranges of layers on local devices or on workers, into one runner."""

import pickle
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, count, groupby
from typing import Any, Protocol

import numpy as np

from llmsrv.backend.batch import Batch, StepResult
from llmsrv.backend.protocols import PendingStep, Runner
from llmsrv.graph import CacheKind
from llmsrv.graph.weights import Bytes, Ints

_SMOOTHING = 0.1


class Stage(Protocol):
    """Holds a range of layers, and works while its caller goes on.

    Its calls are a Runner's, but return at once. They take effect in order, and one thread ends their futures in order.
    """

    description: str
    numerics: str
    layers: int
    cell_bytes: Sequence[int]  # its share of the neutral layout, for each kind of cache
    step_seconds: float  # of late; 0 if it is not measured

    def step(self, batch: Batch) -> Future[StepResult]: ...

    def export_kv(self, cells: Ints, kind: CacheKind) -> Future[Bytes]: ...

    def import_kv(self, cells: Ints, data: Bytes, kind: CacheKind) -> Future[None]: ...

    def release_pages(self, first: int) -> Future[None]: ...

    def close(self) -> None: ...


class LocalStage:
    """Runs a runner on a thread of its own, so that one that computes inside `start` holds up no other stage.

    Every call goes to that same thread, since MLX cannot finish work that another thread left lazy.
    """

    def __init__(self, runner: Runner, layers: int, cell_bytes: Sequence[int]) -> None:
        self.runner = runner
        self.description = runner.description
        self.numerics = runner.numerics
        self.layers = layers
        self.cell_bytes = cell_bytes
        self.step_seconds = 0.0
        self._thread = ThreadPoolExecutor(1, "stage")

    def step(self, batch: Batch) -> Future[StepResult]:
        return self._thread.submit(self._timed_step, batch)

    def export_kv(self, cells: Ints, kind: CacheKind) -> Future[Bytes]:
        if not self.cell_bytes[kind]:
            # Even this waits its turn, or it would reach the next stage before the steps that are still here.
            return self._thread.submit(lambda: np.empty((len(cells), 0), np.uint8))
        return self._thread.submit(self.runner.export_kv, cells, kind)

    def import_kv(self, cells: Ints, data: Bytes, kind: CacheKind) -> Future[None]:
        if not self.cell_bytes[kind]:
            return self._thread.submit(lambda: None)
        return self._thread.submit(self.runner.import_kv, cells, np.ascontiguousarray(data), kind)

    def release_pages(self, first: int) -> Future[None]:
        return self._thread.submit(self.runner.release_pages, first)

    def close(self) -> None:
        with self._thread:
            self._thread.submit(self.runner.close).result()

    def _timed_step(self, batch: Batch) -> StepResult:
        started = time.perf_counter()
        result = self.runner.start(batch).collect()
        self.step_seconds += (time.perf_counter() - started - self.step_seconds) * _SMOOTHING
        return result


class Pipeline:
    """Serves as a Runner whose every call visits each stage in turn, and overtakes no other call.

    So all stages see one order, and each can work on another step. A call that fails takes all later ones with it,
    since they may read what it should have written. Once the caller has been given the error, new calls run again.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = tuple(stages)
        self.description = ", then ".join(stage.description for stage in stages)
        self.numerics = _joint_numerics(stages)
        self._numbers = count()
        self._failures: _Failures = []

    @property
    def max_in_flight(self) -> int:
        """Gives as many steps as keep the slowest stage busy.

        More would only make the steps smaller, and that stage, such as a CPU beside a GPU, would read its weights more
        often for the same tokens.
        """
        seconds = [stage.step_seconds for stage in self.stages]
        return round(sum(seconds) / max(seconds)) if all(seconds) else len(seconds)

    def start(self, batch: Batch) -> PendingStep:
        # The stages read it after this returns, and by then the caller may have changed its block tables and masks.
        last = _deep_copy(batch)
        early = replace(last, logits_requests=(), last_hidden_rows=())

        def visit(at: int, results: list[StepResult]) -> Future[StepResult]:
            own = last if at == len(self.stages) - 1 else early
            return self.stages[at].step(_fed_by(own, results[-1]) if results else own)

        return _Step(partial(self._wait, self._begin(visit)))

    def export_kv(self, cells: Ints, kind: CacheKind = CacheKind.FULL) -> Bytes:
        parts = self._wait(self._begin(lambda at, _: self.stages[at].export_kv(cells, kind)))
        data: Bytes = np.concatenate(parts, axis=1)
        return data

    def import_kv(self, cells: Ints, data: Bytes, kind: CacheKind = CacheKind.FULL) -> None:
        *cuts, width = accumulate(stage.cell_bytes[kind] for stage in self.stages)
        if data.shape != (len(cells), width):
            raise ValueError("the KV data does not match its cells")
        parts = np.split(data, cuts, axis=1)
        self._wait(self._begin(lambda at, _: self.stages[at].import_kv(cells, parts[at], kind)))

    def release_pages(self, first: int) -> None:
        """Returns without waiting. If it fails, the next call reports that."""
        self._begin(lambda at, _: self.stages[at].release_pages(first))

    def close(self) -> None:
        """Closes the stages from first to last, so that each has passed its calls on before the next one stops."""
        with ExitStack() as closing:
            for stage in reversed(self.stages):
                closing.callback(stage.close)

    def _begin(self, visit: "_Visit") -> "_Call":
        call = _Call(next(self._numbers), len(self.stages), visit, self._failures)
        call.advance()
        return call

    def _wait(self, call: "_Call") -> list[Any]:
        try:
            return call.done.result()
        except Exception:
            if call.failures is self._failures:
                self._failures = []
            raise


# Sends a call to the stage with this index, given the answers of the stages before it.
_Visit = Callable[[int, list[Any]], Future[Any]]
# The number and the error of each call that has failed since the caller last heard of a failure.
_Failures = list[tuple[int, BaseException]]


@dataclass
class _Call:
    """Takes one call through the stages. The thread that ends its visit to one stage sends it to the next."""

    number: int
    stages: int
    visit: _Visit
    failures: _Failures
    answers: list[Any] = field(default_factory=list)
    done: Future[list[Any]] = field(default_factory=Future)

    def advance(self) -> None:
        if earlier := [error for number, error in self.failures if number < self.number]:
            self.done.set_exception(earlier[0])
        elif len(self.answers) == self.stages:
            self.done.set_result(self.answers)
        else:
            try:
                answer = self.visit(len(self.answers), self.answers)
            except Exception as error:  # a future's callback would swallow it, and the caller would wait for ever
                self._fail(error)
            else:
                answer.add_done_callback(self._take_answer)

    def _take_answer(self, answer: Future[Any]) -> None:
        if (error := answer.exception()) is not None:
            self._fail(error)
        else:
            self.answers.append(answer.result())
            self.advance()

    def _fail(self, error: BaseException) -> None:
        self.failures.append((self.number, error))
        self.done.set_exception(error)


@dataclass(frozen=True)
class _Step:
    wait: Callable[[], list[StepResult]]

    def collect(self) -> StepResult:
        return self.wait()[-1]


def _fed_by(batch: Batch, previous: StepResult) -> Batch:
    """Gives the batch with the previous stage's outputs as its inputs."""
    return replace(batch, inputs=previous.outputs)


def _deep_copy(batch: Batch) -> Batch:
    """Copies by way of pickle, since `copy.deepcopy` makes a Python call for each entry of each block table."""
    copy: Batch = pickle.loads(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))
    return copy


def _joint_numerics(stages: Sequence[Stage]) -> str:
    """Names each stage's numerics and layers. A split between like devices changes no bit, so it does not show."""
    runs = [(name, sum(stage.layers for stage in run)) for name, run in groupby(stages, lambda stage: stage.numerics)]
    return runs[0][0] if len(runs) == 1 else " | ".join(f"{layers} of {name}" for name, layers in runs)
