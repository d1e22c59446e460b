"""Stands between the engine and its runner, so that every call fails alike."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from llmsrv.backend import BackendError, Batch, PendingStep, Runner, StepResult
from llmsrv.backend.remote import WorkerLostError
from llmsrv.graph import Bytes, CacheKind, Ints

T = TypeVar("T")
P = ParamSpec("P")


class PoolLostError(Exception):
    """A call to the runner failed, so no page can be trusted."""

    def __init__(self, cause: Exception) -> None:
        is_worded_for_users = isinstance(cause, BackendError | WorkerLostError)
        super().__init__(str(cause) if is_worded_for_users else f"{type(cause).__name__}: {cause}".removesuffix(": "))
        self.lost_worker = isinstance(cause, WorkerLostError)


class RunnerGuard:
    """Passes calls to the runner, and turns any failure of theirs into PoolLostError."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.failures = 0  # since the last step that worked; a cluster reports its lost workers itself
        self.last_failure = ""

    @property
    def max_in_flight(self) -> int:
        return self._runner.max_in_flight

    def close(self) -> None:
        self._runner.close()

    def start(self, batch: Batch) -> PendingStep:
        return self._call(self._runner.start, batch)

    def collect(self, step: PendingStep) -> StepResult:
        result = self._call(step.collect)
        self.failures = 0
        return result

    def run(self, batch: Batch) -> None:
        self.collect(self.start(batch))

    def export_kv(self, cells: Ints, kind: CacheKind = CacheKind.FULL) -> Bytes:
        return self._call(self._runner.export_kv, cells, kind)

    def import_kv(self, cells: Ints, data: Bytes, kind: CacheKind = CacheKind.FULL) -> None:
        self._call(self._runner.import_kv, cells, data, kind)

    def release_pages(self, first: int) -> None:
        self._call(self._runner.release_pages, first)

    def _call(self, function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        try:
            return function(*arguments, **named)
        except Exception as error:
            lost = PoolLostError(error)
            if not lost.lost_worker:
                self.failures += 1
                self.last_failure = type(error).__name__
            raise lost from error
