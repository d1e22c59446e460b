"""One worker, as the front sees it. A thread keeps an actor running there for as long as that is possible."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from llmsrv.backend import BackendError, RunnerOptions
from llmsrv.backend.remote import WorkerLostError, WorkerState, WorkerStatus
from llmsrv.cluster import calls
from llmsrv.cluster.actor_link import CALL_SECONDS, Actor
from llmsrv.cluster.calls import Offer
from llmsrv.cluster.graph_codec import pack_ops
from llmsrv.cluster.identity import mismatch
from llmsrv.cluster.node_sources import Hub, Site
from llmsrv.cluster.tensors import Stock, Tensor
from llmsrv.graph import Graph
from llmsrv.system.units import layers_text, size_text

log = logging.getLogger("llmsrv.cluster")

_PING_SECONDS = 1
_LEAST_START_SECONDS = 30
_SLOWEST_DISK_BYTES_A_SECOND = 5 << 20
_CHUNKS_IN_FLIGHT = 3
_PROGRESS_SECONDS = 3
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 2, 120


@dataclass(eq=False)
class Post:
    """One life of a worker's actor."""

    member: "Member"
    site: Site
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
    def __init__(self, name: str, silence_seconds: float, on_change: Callable[[], None]) -> None:
        self.name = name
        self.problem: str | None = None
        self.expected = False  # it is starting, and should be waited for
        self.busy_seconds = 0.0
        self._silence_seconds = silence_seconds
        self._on_change = on_change
        self._post: Post | None = None
        self._rest_seconds = 0.0  # after it failed to start or to load
        self._received_bytes = 0
        self._losses = 0

    @property
    def post(self) -> Post | None:
        """Its actor, if that can take layers."""
        post = self._post
        return post if post and post.offer and not post.actor.loss else None

    def status(self, memory_bytes: int) -> WorkerStatus:
        post = self.post
        state: WorkerState = "starting" if self.expected else "absent"
        if post:
            state = "loading" if post.loading else "ready" if post.layers else "spare"
        device = post.description or post.offer.device.description if post and post.offer else None
        held = (post.layers, post.weight_bytes, memory_bytes) if post else (range(0), 0, 0)
        totals = self._received_bytes, self.busy_seconds, self._losses
        return WorkerStatus(self.name, state, self.problem, device, *held, *totals)

    def keep(self, hub: Hub, number: int, graph: Graph, ranges: Sequence[range]) -> None:
        """For ever. `ranges` are those whose size the worker is to say."""
        ops = pack_ops(graph)
        while True:
            site = hub.site(number)
            self.expected = not self._rest_seconds
            while True:
                post = self._start(site)
                while not post.actor.loss:
                    self._attend(post, ops, ranges)
                self._mourn(post)
                if not self.expected:
                    break
            rested_at = time.monotonic() + self._rest_seconds
            while not site.ended and time.monotonic() < rested_at:
                time.sleep(_PING_SECONDS)

    def load(self, post: Post, layers: range, graph: Graph, options: RunnerOptions, stock: Stock) -> None:
        """An empty range frees its memory. May raise WorkerLostError or BackendError."""
        if (post.layers, post.options) == (layers, options):
            return
        post.layers, post.options, post.loading, post.weight_bytes = layers, options, bool(layers), 0
        post.actor.call(calls.Unload())
        if not layers:
            post.site.tell("spare    it holds no layers now")
            return
        parcel = stock.parcel(graph.layer_range(layers.start, layers.stop))
        seconds = CALL_SECONDS + sum(tensor.size for tensor in set(parcel.tensors)) / _SLOWEST_DISK_BYTES_A_SECOND
        self._send(post, post.actor.call(calls.FindMissing(parcel.tensors), seconds=seconds), stock)
        post.description, post.numerics = post.actor.call(calls.Load(parcel, options), seconds=seconds)
        assert post.offer
        post.loading, post.weight_bytes, self._rest_seconds = False, weight_bytes(post.offer, layers), 0
        post.site.tell(f"ready    {layers_text(layers)}, {size_text(post.weight_bytes)}, on {post.description}")

    def _start(self, site: Site) -> Post:
        post = Post(self, site, site.link.spawn(site.node_id, self._on_change))
        site.on_end = post.actor.lose
        if site.end_cause:
            post.actor.lose(site.end_cause)
        return post

    def _attend(self, post: Post, ops: bytes, ranges: Sequence[range]) -> None:
        start_seconds = max(_LEAST_START_SECONDS, 3 * self._silence_seconds)
        patience = 2 * start_seconds
        try:
            if post.offer:
                post.actor.wait_for_loss(_PING_SECONDS)
                post.actor.ping(patience, self._silence_seconds)
                return
            identity, post.answered = post.actor.ping(patience, start_seconds), True
            if difference := mismatch(identity):
                raise BackendError(difference)
            post.actor.connect(start_seconds)
            self._welcome(post, post.actor.call(calls.GetOffer(post.site.options, ops, list(ranges)), start_seconds))
        except (WorkerLostError, BackendError) as error:
            post.actor.lose(str(error))

    def _welcome(self, post: Post, offer: Offer) -> None:
        last = self._post
        if last and last.offer and last.site.node_id == post.site.node_id:
            offer = replace(offer, device=last.offer.device)  # the lost process may not have freed its memory yet
        post.offer, self._post, self.expected = offer, post, True
        log.info("worker   %s: %s, %s", self.name, offer.device.name, offer.device.description)
        self._on_change()

    def _mourn(self, post: Post) -> None:
        """One that worked is started again at once. One that could not start or load rests first."""
        failed = not post.site.ended and (post.loading or not post.offer)
        if post.offer or post.actor.loss != self.problem:
            log.warning("%s worker %s: %s", "lost" if post.offer else "cannot use", self.name, post.actor.loss)
            post.site.tell(f"stopped  by the front, since {post.actor.loss}")
        if failed:
            self._rest_seconds = min(max(_FIRST_REST_SECONDS, 2 * self._rest_seconds), _LONGEST_REST_SECONDS)
        if not post.answered:
            post.site.dismiss()
        self._losses += bool(post.offer)
        self.problem, self.expected = post.actor.loss, not failed and not post.site.ended
        self._on_change()

    def _send(self, post: Post, tensors: list[Tensor], stock: Stock) -> None:
        total, sent, told_at = sum(tensor.size for tensor in tensors), 0, time.monotonic()
        flying: deque[Future[None]] = deque()
        if total:
            copy = post.site.options.model
            source = f"{copy!r} differs from the front's model" if copy else "it has no copy that matches"
            log.info("sending  %s to %s, since %s", size_text(total), self.name, source)
            post.site.tell(f"needs    {size_text(total)} from the front, since {source}")
        for tensor in tensors:
            offset = 0
            for chunk in stock.chunks(tensor):
                flying.append(post.actor.send(calls.Receive(tensor, offset, chunk)))
                offset, sent = offset + len(chunk), sent + len(chunk)
                self._received_bytes += len(chunk)
                while len(flying) > (_CHUNKS_IN_FLIGHT if sent < total else 0):
                    flying.popleft().result()
                if sent == total or time.monotonic() - told_at > _PROGRESS_SECONDS:
                    progress = f"{size_text(sent)} of {size_text(total)} ({sent / total:.0%})"
                    log.info("sent     %s to %s", progress, self.name)
                    post.site.tell(f"received {progress}")
                    told_at = time.monotonic()


def weight_bytes(offer: Offer, layers: range) -> int:
    """From the sizes of the least ranges. The whole model has its own, since its two ends may share a matrix."""
    sizes = offer.weight_bytes
    if layers in sizes:
        return sizes[layers]
    return sum(size for each, size in sizes.items() if layers.start <= each.start and each.stop <= layers.stop)
