"""Finds a Ray node for each worker that the front was told to use."""

import logging
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from llmsrv.backend.remote import WorkerLostError
from llmsrv.cluster.actor_link import ActorLink
from llmsrv.cluster.calls import StageOptions
from llmsrv.cluster.child_pipe import NodeOrder
from llmsrv.cluster.children import RayError

log = logging.getLogger("llmsrv.cluster")

LOCAL = "local"  # a worker on the front's own node

_RETRY_SECONDS = 2


@dataclass(eq=False)
class WorkerNode:
    link: ActorLink
    node_id: str
    options: StageOptions
    tell: Callable[[str], None] = lambda text: None  # the worker's own log
    dismiss: Callable[[], None] = lambda: None  # has the worker start its node afresh
    on_end: Callable[[str], None] = lambda cause: None
    end_cause: str | None = field(default=None, init=False)

    @property
    def ended(self) -> bool:
        return self.end_cause is not None or self.link.ended

    def end(self, cause: str) -> None:
        self.end_cause = cause
        self.on_end(cause)


class ClosedError(Exception):
    """The cluster has been closed, so no node will come."""


class NodeSource(Protocol):
    def node(self, worker: int) -> WorkerNode:
        """Waits until the worker with this index has a node, or raises ClosedError."""

    def close(self) -> None:
        """Ends its threads, sockets and child processes, and so every actor on its nodes."""


class RestartingLink:
    """Starts an ActorLink again whenever it has ended. The first start may raise RayError."""

    def __init__(self, order: NodeOrder) -> None:
        self.closed = threading.Event()
        self._order = order
        self._starting = threading.Lock()
        self._link = ActorLink(order)

    def current(self) -> ActorLink:
        """Waits for a link that works, or raises ClosedError."""
        with self._starting:
            if self._link.ended and not self.closed.is_set():
                log.warning("Ray stopped on the front, and is being started again")
                self._link.close()
            while not self.closed.is_set():
                if not self._link.ended:
                    return self._link
                try:
                    self._link = ActorLink(self._order)
                except RayError as error:
                    log.warning("%s", error)
                    self.closed.wait(_RETRY_SECONDS)
            raise ClosedError

    def close(self) -> None:
        self.closed.set()
        with self._starting:
            self._link.close()


def is_called(name: str, address: str, host_name: str) -> bool:
    """Says whether a name in --rpc means this machine."""
    if name.lower() in (address, host_name.lower(), host_name.lower().partition(".")[0]):
        return True
    try:
        return address in socket.gethostbyname_ex(name)[2]
    except (OSError, UnicodeError):
        return False


class ExistingCluster:
    """Finds nodes in another's Ray cluster. They run no `llmsrv worker`, so each takes the front's options."""

    def __init__(self, ray: RestartingLink, names: Sequence[str], options: StageOptions) -> None:
        self._ray = ray
        self._names = names
        self._options = options

    def node(self, worker: int) -> WorkerNode:
        name = self._names[worker]
        while True:
            link = self._ray.current()
            with suppress(WorkerLostError):
                for node_id, address, host_name in link.nodes():
                    if node_id == link.node_id if name == LOCAL else is_called(name, address, host_name):
                        return WorkerNode(link, node_id, self._options)
            self._ray.closed.wait(_RETRY_SECONDS)

    def close(self) -> None:
        self._ray.close()
