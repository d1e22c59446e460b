"""Runs a model that is split across workers. A thread lays the layers out again whenever one is lost."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from typing import Protocol

from llmsrv.backend import BackendError, Batch, PendingStep, RunnerOptions
from llmsrv.backend.remote import Presence, WorkerLostError, WorkerStatus
from llmsrv.cluster.calls import Offer
from llmsrv.cluster.member import Member
from llmsrv.cluster.node_sources import NodeSource
from llmsrv.cluster.remote_stages import RemoteStages
from llmsrv.cluster.tensors import Stock
from llmsrv.cluster.threads import Threads
from llmsrv.graph import Bytes, CacheKind, Graph, Ints
from llmsrv.system.units import layers_text, size_text

log = logging.getLogger("llmsrv.cluster")

_REMINDER_SECONDS = 15
_QUIET_SECONDS = 3  # with no step, before the cache is given up so that a worker that came back gets layers
_SILENCES_OF_GRACE = 6  # that running requests wait for a worker without which the model does not fit

Offers = Mapping[int, Offer]  # by the worker's place in --rpc


class Planner(Protocol):
    def first(self, offers: Offers) -> tuple[dict[int, range], RunnerOptions]:
        """Chooses each worker's layers, and the pools, whose sizes then stay."""

    def again(self, offers: Offers) -> dict[int, range]:
        """Chooses each worker's layers anew, or raises BackendError if the model does not fit."""

    def memory_bytes(self, offers: Offers) -> dict[int, int]: ...


def least_ranges(graph: Graph) -> list[range]:
    """Divides the layers into the ranges that cannot be cut."""
    cuts = sorted({graph.cut_before(layer) for layer in range(len(graph.layers) + 1)})
    return [range(start, stop) for start, stop in pairwise(cuts)]


class Cluster:
    """Serves as a Runner and a Remote. Making one waits for every worker, and loads them. It owns its node source."""

    def __init__(
        self,
        graph: Graph,
        source: NodeSource,
        names: Sequence[str],
        planner: Planner,
        silence_seconds: float,
        on_wait: Callable[[str], None],
    ) -> None:
        self._graph = graph
        self._source = source
        self._planner = planner
        self._stock = Stock()
        self._grace_seconds = _SILENCES_OF_GRACE * silence_seconds
        self._changed = threading.Event()
        self._closed = threading.Event()
        self._threads = Threads()
        self._wake: Callable[[], None] = lambda: None
        self._members = [Member(name, silence_seconds, self._note_change, self._closed) for name in _distinct(names)]
        self._outage_at = 0.0
        self._planned_for: set[int] = set()
        self.outage: str | None = None
        ranges = [*least_ranges(graph), range(len(graph.layers))]
        try:
            for number, member in enumerate(self._members):
                self._threads.start("worker", member.supervise, source, number, graph, ranges)
            self._latest = self._in_use = self._first_stages(on_wait)
        except BaseException:
            self._stop()
            raise
        self.numerics = self._latest.pipeline.numerics
        self.description = self._latest.pipeline.description
        self._threads.start("cluster", self._replan_on_changes)

    @property
    def max_in_flight(self) -> int:
        """Counts the workers that hold layers, so it may change when `poll` returns FRESH."""
        return self._in_use.pipeline.max_in_flight

    @property
    def keeps_numerics(self) -> bool:
        return self._in_use.pipeline.numerics == self.numerics

    def lines(self) -> list[str]:
        return [
            f"{layers_text(each.layers)}, {size_text(each.weight_bytes)}, on {each.member.name}: {each.description}"
            for each in self._latest.sessions
        ]

    def workers(self) -> list[WorkerStatus]:
        memory = self._planner.memory_bytes(self._offers())
        return [member.status(memory.get(number, 0)) for number, member in enumerate(self._members)]

    def on_change(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def poll(self) -> Presence:
        latest = self._latest
        if latest.broken:
            is_overdue = self.outage and time.monotonic() - self._outage_at > self._grace_seconds
            return Presence.OVERDUE if is_overdue else Presence.AWAY
        is_known, self._in_use = latest is self._in_use, latest
        return Presence.READY if is_known else Presence.FRESH

    def start(self, batch: Batch) -> PendingStep:
        return self._in_use.pipeline.start(batch)

    def export_kv(self, cells: Ints, kind: CacheKind = CacheKind.FULL) -> Bytes:
        return self._in_use.pipeline.export_kv(cells, kind)

    def import_kv(self, cells: Ints, data: Bytes, kind: CacheKind = CacheKind.FULL) -> None:
        self._in_use.pipeline.import_kv(cells, data, kind)

    def release_pages(self, first: int) -> None:
        self._in_use.pipeline.release_pages(first)

    def close(self) -> None:
        """Ends every actor, and the front's threads, sockets and child processes. Workers then wait to join again."""
        self._closed.set()  # first, so that the actors are not started again
        self._latest.pipeline.close()
        self._stop()

    def _stop(self) -> None:
        self._closed.set()
        self._changed.set()
        self._source.close()
        self._threads.join()

    def _note_change(self) -> None:
        self._changed.set()
        self._wake()

    def _wait(self, seconds: float) -> None:
        self._changed.wait(seconds)
        self._changed.clear()

    def _offers(self) -> dict[int, Offer]:
        sessions = (member.session for member in self._members)
        return {number: session.offer for number, session in enumerate(sessions) if session and session.offer}

    def _absent(self) -> str:
        absent = (each for each in self._members if not each.session)
        return ", ".join(f"{each.name} ({each.problem})" if each.problem else each.name for each in absent)

    def _first_stages(self, on_wait: Callable[[str], None]) -> RemoteStages:
        reminded_at = time.monotonic()
        while True:
            on_wait(self._absent())
            if len(offers := self._offers()) == len(self._members):
                layout, self._options = self._planner.first(offers)
                with suppress(WorkerLostError):
                    return self._load(layout)
            elif time.monotonic() - reminded_at > _REMINDER_SECONDS:
                log.info("waiting  for %s", self._absent())
                reminded_at = time.monotonic()
            self._wait(1)

    def _load(self, layout: dict[int, range]) -> RemoteStages:
        """Loads a layout, which has a range, perhaps an empty one, for each worker that was there."""

        def load(number: int) -> None:
            try:
                sessions[number].member.load(sessions[number], layout[number], self._graph, self._options, self._stock)
            except BackendError as error:
                raise BackendError(f"worker {sessions[number].member.name}: {error}") from error

        sessions = {number: session for number in layout if (session := self._members[number].session)}
        if len(sessions) < len(layout):
            raise WorkerLostError
        with ThreadPoolExecutor(len(sessions)) as threads:
            list(threads.map(load, sessions))
        self._planned_for = set(layout)
        ordered = sorted(
            (session for session in sessions.values() if session.layers), key=lambda session: session.layers.start
        )
        return RemoteStages(ordered, self._graph, self._options.kv_format)

    def _replan_on_changes(self) -> None:
        while True:
            self._wait(1)
            if self._closed.is_set():
                return
            try:
                if not self._latest.broken:
                    self._take_back_workers()
                if self._latest.broken and not any(each.expected and not each.session for each in self._members):
                    self._replace_stages()
            except (WorkerLostError, BackendError):
                pass  # that worker has been reported, and is tried again after a back-off
            except Exception:
                log.exception("the cluster hit a fault of its own; please report this")
            if self._latest.broken or self._latest is not self._in_use:
                self._wake()

    def _take_back_workers(self) -> None:
        offers = self._offers()
        if set(offers) - self._planned_for and self._latest.idle_seconds > _QUIET_SECONDS:
            self._planned_for = set(offers)
            layout = self._planner.again(offers)
            self._latest.retired = any(
                session.layers != layers
                for number, layers in layout.items()
                if (session := self._members[number].session)
            )

    def _replace_stages(self) -> None:
        try:
            layout = self._planner.again(self._offers())
        except BackendError as error:
            if self._closed.is_set():
                return
            outage = f"{error}; waiting for {self._absent() or 'a worker with more memory'}"
            if self.outage is None:
                self._outage_at = time.monotonic()
                log.error("%s", outage)
            self.outage = outage
            return
        self.outage = None
        self._latest = self._load(layout)
        for line in self.lines():
            log.info("resumed  %s", line)
        if self._latest.pipeline.numerics != self.numerics:
            log.warning(
                "some layers now lie on another kind of device, so replies may differ within rounding; until they are "
                "back, slots are saved as tokens only, and the disk tier is not used"
            )


def _distinct(names: Sequence[str]) -> list[str]:
    return [f"{name}#{names[: at + 1].count(name)}" if names.count(name) > 1 else name for at, name in enumerate(names)]
