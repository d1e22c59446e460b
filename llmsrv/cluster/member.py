"""Looks after one worker for the front: keeps an actor running there whenever it can, and loads layers into it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace

from llmsrv.backend import BackendError, RunnerOptions
from llmsrv.backend.remote import WorkerLostError, WorkerState, WorkerStatus
from llmsrv.cluster import calls
from llmsrv.cluster.actor_link import CALL_SECONDS, Actor
from llmsrv.cluster.calls import Offer
from llmsrv.cluster.graph_codec import pack_ops
from llmsrv.cluster.identity import mismatch
from llmsrv.cluster.node_sources import ClosedError, NodeSource, WorkerNode
from llmsrv.cluster.tensors import Stock, Tensor
from llmsrv.graph import Graph
from llmsrv.system.units import layers_text, size_text

log = logging.getLogger("llmsrv.cluster")

_PING_SECONDS = 1
_LEAST_START_SECONDS = 30
_SLOWEST_DISK_BYTES_A_SECOND = 5 << 20
_CHUNKS_IN_FLIGHT = 3
_PROGRESS_SECONDS = 3
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 2, 120


@dataclass(eq=False)
class Session:
    """Holds what the front knows of one of a worker's actors, from its start to its loss."""

    member: "Member"
    node: WorkerNode
    actor: Actor
    offer: Offer | None = None
    answered: bool = False
    layers: range = range(0)
    options: RunnerOptions | None = None
    loading: bool = False
    weight_bytes: int = 0
    description: str = ""
    numerics: str = ""


class Member:
    def __init__(
        self, name: str, silence_seconds: float, on_change: Callable[[], None], closed: threading.Event
    ) -> None:
        self.name = name
        self.problem: str | None = None
        self.expected = False  # it is starting, and should be waited for
        self.busy_seconds = 0.0
        self._silence_seconds = silence_seconds
        self._on_change = on_change
        self._closed = closed
        self._session: Session | None = None
        self._backoff_seconds = 0.0  # after it failed to start or to load
        self._received_bytes = 0
        self._losses = 0

    @property
    def session(self) -> Session | None:
        """Gives its current session, if that can take layers."""
        session = self._session
        return session if session and session.offer and not session.actor.loss else None

    def status(self, memory_bytes: int) -> WorkerStatus:
        session = self.session
        state: WorkerState = "starting" if self.expected else "absent"
        if session:
            state = "loading" if session.loading else "ready" if session.layers else "spare"
        device = session.description or session.offer.device.description if session and session.offer else None
        held = (session.layers, session.weight_bytes, memory_bytes) if session else (range(0), 0, 0)
        totals = self._received_bytes, self.busy_seconds, self._losses
        return WorkerStatus(self.name, state, self.problem, device, *held, *totals)

    def supervise(self, source: NodeSource, number: int, graph: Graph, ranges: Sequence[range]) -> None:
        """Keeps an actor running until the cluster is closed. `ranges` are those whose size the worker is to say."""
        ops = pack_ops(graph)
        with suppress(ClosedError):
            while True:
                node = source.node(number)
                self.expected = not self._backoff_seconds
                while True:
                    session = self._start(node)
                    while not session.actor.loss:
                        self._connect_or_ping(session, ops, ranges)
                    if self._closed.is_set():
                        return
                    self._record_loss(session)
                    if not self.expected:
                        break
                retry_at = time.monotonic() + self._backoff_seconds
                while not node.ended and time.monotonic() < retry_at:
                    if self._closed.wait(_PING_SECONDS):
                        return

    def load(self, session: Session, layers: range, graph: Graph, options: RunnerOptions, stock: Stock) -> None:
        """Loads these layers, or frees its memory for an empty range. It may raise WorkerLostError or BackendError."""
        if (session.layers, session.options) == (layers, options):
            return
        session.layers, session.options, session.loading, session.weight_bytes = layers, options, bool(layers), 0
        session.actor.call(calls.Unload())
        if not layers:
            session.node.tell("spare    it holds no layers now")
            return
        parcel = stock.parcel(graph.layer_range(layers.start, layers.stop))
        seconds = CALL_SECONDS + sum(tensor.size for tensor in set(parcel.tensors)) / _SLOWEST_DISK_BYTES_A_SECOND
        self._send(session, session.actor.call(calls.FindMissing(parcel.tensors), seconds=seconds), stock)
        session.description, session.numerics = session.actor.call(calls.Load(parcel, options), seconds=seconds)
        assert session.offer
        session.loading, session.weight_bytes, self._backoff_seconds = False, weight_bytes(session.offer, layers), 0
        session.node.tell(
            f"ready    {layers_text(layers)}, {size_text(session.weight_bytes)}, on {session.description}"
        )

    def _start(self, node: WorkerNode) -> Session:
        session = Session(self, node, node.link.spawn(node.node_id, self._on_change))
        node.on_end = session.actor.lose
        if node.end_cause:
            session.actor.lose(node.end_cause)
        return session

    def _connect_or_ping(self, session: Session, ops: bytes, ranges: Sequence[range]) -> None:
        start_seconds = max(_LEAST_START_SECONDS, 3 * self._silence_seconds)
        patience = 2 * start_seconds
        try:
            if session.offer:
                session.actor.wait_for_loss(_PING_SECONDS)
                session.actor.ping(patience, self._silence_seconds)
                return
            identity, session.answered = session.actor.ping(patience, start_seconds), True
            if difference := mismatch(identity):
                raise BackendError(difference)
            session.actor.connect(start_seconds)
            self._accept_offer(
                session, session.actor.call(calls.GetOffer(session.node.options, ops, list(ranges)), start_seconds)
            )
        except (WorkerLostError, BackendError) as error:
            session.actor.lose(str(error))

    def _accept_offer(self, session: Session, offer: Offer) -> None:
        last = self._session
        if last and last.offer and last.node.node_id == session.node.node_id:
            offer = replace(offer, device=last.offer.device)  # the lost process may not have freed its memory yet
        session.offer, self._session, self.expected = offer, session, True
        log.info("worker   %s: %s, %s", self.name, offer.device.name, offer.device.description)
        self._on_change()

    def _record_loss(self, session: Session) -> None:
        """Reports a lost actor. One that worked is started again at once, and any other after a back-off."""
        failed = not session.node.ended and (session.loading or not session.offer)
        if session.offer or session.actor.loss != self.problem:
            log.warning("%s worker %s: %s", "lost" if session.offer else "cannot use", self.name, session.actor.loss)
            session.node.tell(f"stopped  by the front, since {session.actor.loss}")
        if failed:
            self._backoff_seconds = min(
                max(_FIRST_BACKOFF_SECONDS, 2 * self._backoff_seconds), _LONGEST_BACKOFF_SECONDS
            )
        if not session.answered:
            session.node.dismiss()
        if session.offer:
            self._losses += 1
        self.problem, self.expected = session.actor.loss, not failed and not session.node.ended
        self._on_change()

    def _send(self, session: Session, tensors: list[Tensor], stock: Stock) -> None:
        total, sent, told_at = sum(tensor.size for tensor in tensors), 0, time.monotonic()
        in_flight: deque[Future[None]] = deque()
        if total:
            copy = session.node.options.model
            source = f"{copy!r} differs from the front's model" if copy else "it has no copy that matches"
            log.info("sending  %s to %s, since %s", size_text(total), self.name, source)
            session.node.tell(f"needs    {size_text(total)} from the front, since {source}")
        for tensor in tensors:
            offset = 0
            for chunk in stock.chunks(tensor):
                in_flight.append(session.actor.send(calls.Receive(tensor, offset, chunk)))
                offset, sent = offset + len(chunk), sent + len(chunk)
                self._received_bytes += len(chunk)
                while len(in_flight) > (_CHUNKS_IN_FLIGHT if sent < total else 0):
                    in_flight.popleft().result()
                if sent == total or time.monotonic() - told_at > _PROGRESS_SECONDS:
                    progress = f"{size_text(sent)} of {size_text(total)} ({sent / total:.0%})"
                    log.info("sent     %s to %s", progress, self.name)
                    session.node.tell(f"received {progress}")
                    told_at = time.monotonic()


def weight_bytes(offer: Offer, layers: range) -> int:
    """Sums the sizes of the least ranges. The whole model has its own size, since its ends may share a matrix."""
    sizes = offer.weight_bytes
    if layers in sizes:
        return sizes[layers]
    return sum(size for each, size in sizes.items() if layers.start <= each.start and each.stop <= layers.stop)
