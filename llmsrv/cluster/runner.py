"""The runner of a model that is split across workers. A thread lays the layers out again whenever one is lost."""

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
from llmsrv.cluster.chain import Chain
from llmsrv.cluster.member import Member
from llmsrv.cluster.node_sources import Hub
from llmsrv.cluster.tensors import Stock
from llmsrv.graph import Bytes, CacheKind, Graph, Ints
from llmsrv.system.units import layers_text, size_text

log = logging.getLogger("llmsrv.cluster")

_REMINDER_SECONDS = 15
_QUIET_SECONDS = 3  # with no step, before the cache is given up so that a worker that came back gets layers
_SILENCES_OF_GRACE = 6  # that running requests wait for a worker without which the model does not fit

Offers = Mapping[int, Offer]  # by the worker's place in --rpc


class Planner(Protocol):
    def first(self, offers: Offers) -> tuple[dict[int, range], RunnerOptions]:
        """Each worker's layers, and the pools, whose sizes then stay."""

    def again(self, offers: Offers) -> dict[int, range]:
        """Raises BackendError if the model does not fit."""

    def memory_bytes(self, offers: Offers) -> dict[int, int]: ...


def least_ranges(graph: Graph) -> list[range]:
    """Those that cannot be cut."""
    cuts = sorted({graph.cut_before(layer) for layer in range(len(graph.layers) + 1)})
    return [range(start, stop) for start, stop in pairwise(cuts)]


class Cluster:
    """A Runner, and a Remote. Making one waits for every worker, and loads them."""

    def __init__(
        self,
        graph: Graph,
        hub: Hub,
        names: Sequence[str],
        planner: Planner,
        silence_seconds: float,
        on_wait: Callable[[str], None],
    ) -> None:
        self._graph = graph
        self._planner = planner
        self._stock = Stock()
        self._grace_seconds = _SILENCES_OF_GRACE * silence_seconds
        self._changed = threading.Event()
        self._wake: Callable[[], None] = lambda: None
        self._members = [Member(name, silence_seconds, self._note_change) for name in _distinct(names)]
        self._outage_at = 0.0
        self._planned_for: set[int] = set()
        self.outage: str | None = None
        ranges = [*least_ranges(graph), range(len(graph.layers))]
        for number, member in enumerate(self._members):
            threading.Thread(target=member.keep, args=(hub, number, graph, ranges), name="worker", daemon=True).start()
        self._chain = self._in_use = self._first_chain(on_wait)
        self.numerics = self._chain.numerics
        self.description = ", then ".join(post.member.name for post in self._chain.posts)
        threading.Thread(target=self._hint, name="cluster", daemon=True).start()

    @property
    def stages(self) -> int:
        return len(self._in_use.posts)

    @property
    def keeps_numerics(self) -> bool:
        return self._in_use.numerics == self.numerics

    def lines(self) -> list[str]:
        return [
            f"{layers_text(post.layers)}, {size_text(post.weight_bytes)}, on {post.member.name}: {post.description}"
            for post in self._chain.posts
        ]

    def workers(self) -> list[WorkerStatus]:
        memory = self._planner.memory_bytes(self._offers())
        return [member.status(memory.get(number, 0)) for number, member in enumerate(self._members)]

    def on_change(self, wake: Callable[[], None]) -> None:
        self._wake = wake

    def poll(self) -> Presence:
        chain = self._chain
        if chain.broken:
            is_overdue = self.outage and time.monotonic() - self._outage_at > self._grace_seconds
            return Presence.OVERDUE if is_overdue else Presence.AWAY
        is_known, self._in_use = chain is self._in_use, chain
        return Presence.READY if is_known else Presence.FRESH

    def start(self, batch: Batch) -> PendingStep:
        return self._in_use.start(batch)

    def export_kv(self, cells: Ints, kind: CacheKind = CacheKind.FULL) -> Bytes:
        return self._in_use.export_kv(cells, kind)

    def import_kv(self, cells: Ints, data: Bytes, kind: CacheKind = CacheKind.FULL) -> None:
        self._in_use.import_kv(cells, data, kind)

    def release_pages(self, first: int) -> None:
        self._in_use.release_pages(first)

    def _note_change(self) -> None:
        self._changed.set()
        self._wake()

    def _wait(self, seconds: float) -> None:
        self._changed.wait(seconds)
        self._changed.clear()

    def _offers(self) -> dict[int, Offer]:
        posts = (member.post for member in self._members)
        return {number: post.offer for number, post in enumerate(posts) if post and post.offer}

    def _absent(self) -> str:
        absent = (each for each in self._members if not each.post)
        return ", ".join(f"{each.name} ({each.problem})" if each.problem else each.name for each in absent)

    def _first_chain(self, on_wait: Callable[[str], None]) -> Chain:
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

    def _load(self, layout: dict[int, range]) -> Chain:
        """The layout has a range, perhaps an empty one, for each worker that was there."""

        def load(number: int) -> None:
            try:
                posts[number].member.load(posts[number], layout[number], self._graph, self._options, self._stock)
            except BackendError as error:
                raise BackendError(f"worker {posts[number].member.name}: {error}") from error

        posts = {number: post for number in layout if (post := self._members[number].post)}
        if len(posts) < len(layout):
            raise WorkerLostError
        with ThreadPoolExecutor(len(posts)) as threads:
            list(threads.map(load, posts))
        self._planned_for = set(layout)
        ordered = sorted((post for post in posts.values() if post.layers), key=lambda post: post.layers.start)
        return Chain(ordered, self._graph, self._options.kv_format)

    def _hint(self) -> None:
        while True:
            self._wait(1)
            try:
                if not self._chain.broken:
                    self._take_back_workers()
                if self._chain.broken and not any(each.expected and not each.post for each in self._members):
                    self._replace_chain()
            except (WorkerLostError, BackendError):
                pass  # that worker has been reported, and now rests
            except Exception:
                log.exception("the cluster hit a fault of its own; please report this")
            if self._chain.broken or self._chain is not self._in_use:
                self._wake()

    def _take_back_workers(self) -> None:
        offers = self._offers()
        if set(offers) - self._planned_for and self._chain.idle_seconds > _QUIET_SECONDS:
            self._planned_for = set(offers)
            layout = self._planner.again(offers)
            self._chain.retired = any(
                post.layers != layers for number, layers in layout.items() if (post := self._members[number].post)
            )

    def _replace_chain(self) -> None:
        try:
            layout = self._planner.again(self._offers())
        except BackendError as error:
            outage = f"{error}; waiting for {self._absent() or 'a worker with more memory'}"
            if self.outage is None:
                self._outage_at = time.monotonic()
                log.error("%s", outage)
            self.outage = outage
            return
        self.outage = None
        self._chain = self._load(layout)
        for line in self.lines():
            log.info("resumed  %s", line)
        if self._chain.numerics != self.numerics:
            log.warning(
                "some layers now lie on another kind of device, so replies may differ within rounding; until they are "
                "back, slots are saved as tokens only, and the disk tier is not used"
            )


def _distinct(names: Sequence[str]) -> list[str]:
    return [f"{name}#{names[: at + 1].count(name)}" if names.count(name) > 1 else name for at, name in enumerate(names)]
