"""Makes a pipeline's stages of the workers of one layout."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from llmsrv.backend import BackendError, Batch, StepResult
from llmsrv.backend.pipeline import Pipeline
from llmsrv.backend.remote import WorkerLostError
from llmsrv.cluster import calls
from llmsrv.cluster.member import Session
from llmsrv.graph import Bytes, CacheKind, Graph, Ints, KvFormat

T = TypeVar("T")
R = TypeVar("R")


class RemoteStages:
    """Holds the workers of one layout, in the order of their layers. Once one is lost, every call to each fails."""

    def __init__(self, sessions: Sequence[Session], graph: Graph, kv_format: KvFormat) -> None:
        self.sessions = tuple(sessions)
        self.retired = False  # its workers are to hold other layers
        parts = (graph.layer_range(each.layers.start, each.layers.stop) for each in sessions)
        self._stages = [
            _RemoteStage(session, kv_format.sizes(part), lambda: self.broken)
            for session, part in zip(sessions, parts, strict=True)
        ]
        self.pipeline = Pipeline(self._stages)

    @property
    def broken(self) -> bool:
        return self.retired or any(session.actor.loss for session in self.sessions)

    @property
    def idle_seconds(self) -> float:
        return min(stage.idle_seconds for stage in self._stages)


class _RemoteStage:
    """Sends each of a Stage's calls to a worker's actor. Every failure is a WorkerLostError."""

    def __init__(self, session: Session, cell_bytes: Sequence[int], is_broken: Callable[[], bool]) -> None:
        self.description = session.member.name
        self.numerics = session.numerics
        self.layers = len(session.layers)
        self.cell_bytes = cell_bytes
        self.step_seconds = 0.0  # so that each worker gets a step, which also hides the network's delay
        self._session = session
        self._is_broken = is_broken
        self._newest: Future[Any] | None = None
        self._used_at = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0 if self._newest and not self._newest.done() else time.monotonic() - self._used_at

    def step(self, batch: Batch) -> Future[StepResult]:
        return self._send(calls.Step(batch), self._count_seconds)

    def export_kv(self, cells: Ints, kind: CacheKind) -> Future[Bytes]:
        return self._send(calls.ExportKv(cells, kind), lambda data: data)

    def import_kv(self, cells: Ints, data: Bytes, kind: CacheKind) -> Future[None]:
        return self._send(calls.ImportKv(cells, data, kind), lambda _: None)

    def release_pages(self, first: int) -> Future[None]:
        return self._send(calls.ReleasePages(first), lambda _: None)

    def close(self) -> None:
        self._session.actor.lose("the front has closed the model")

    def _count_seconds(self, answer: tuple[StepResult, float]) -> StepResult:
        result, seconds = answer
        self._session.member.busy_seconds += seconds
        return result

    def _send(self, call: calls.Call[T], result_of: Callable[[T], R]) -> Future[R]:
        result = self._newest = Future[R]()

        def settle(answer: Future[T]) -> None:
            self._used_at = time.monotonic()
            try:
                value = result_of(answer.result())
                self._check_whole()
            except Exception as error:
                result.set_exception(self._as_loss(error))
            else:
                result.set_result(value)

        try:
            self._check_whole()
            self._session.actor.send(call).add_done_callback(settle)
        except Exception as error:
            result.set_exception(self._as_loss(error))
        return result

    def _check_whole(self) -> None:
        if self._is_broken():
            raise WorkerLostError(self._session.actor.loss or "another worker was lost")

    def _as_loss(self, error: Exception) -> WorkerLostError:
        if isinstance(error, WorkerLostError | BackendError):
            return WorkerLostError(f"{self.description}: {error}")
        self._session.actor.lose(f"a call to it failed ({error!r})")
        return WorkerLostError(f"{self.description}: {error!r}")
