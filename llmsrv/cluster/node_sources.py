"""Where the front finds a Ray node for each worker that it was told to use."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from llmsrv.backend.remote import WorkerLostError
from llmsrv.cluster.actor_link import Link
from llmsrv.cluster.calls import StageOptions
from llmsrv.cluster.child_pipe import NodeOrder
from llmsrv.cluster.children import RayError

log = logging.getLogger("llmsrv.cluster")

LOCAL = "local"  # a worker on the front's own node

_RETRY_SECONDS = 2


@dataclass(eq=False)
class Site:
    link: Link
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


class Hub(Protocol):
    def site(self, worker: int) -> Site:
        """Waits until there is one."""


class Ray:
    """A link that is started again if it ends. The first start may raise RayError."""

    def __init__(self, order: NodeOrder) -> None:
        self._order = order
        self._starting = threading.Lock()
        self._link = Link(order)

    def link(self) -> Link:
        with self._starting:
            if self._link.ended:
                log.warning("Ray stopped on the front, and is being started again")
            while self._link.ended:
                try:
                    self._link = Link(self._order)
                except RayError as error:
                    log.warning("%s", error)
                    time.sleep(_RETRY_SECONDS)
            return self._link


def is_called(name: str, address: str, host_name: str) -> bool:
    """Whether a name in --rpc means this machine."""
    if name.lower() in (address, host_name.lower(), host_name.lower().partition(".")[0]):
        return True
    try:
        return address in socket.gethostbyname_ex(name)[2]
    except (OSError, UnicodeError):
        return False


class ExistingCluster:
    """Its nodes run no `llmsrv worker`, so each takes the front's options."""

    def __init__(self, ray: Ray, names: Sequence[str], options: StageOptions) -> None:
        self._ray = ray
        self._names = names
        self._options = options

    def site(self, worker: int) -> Site:
        name = self._names[worker]
        while True:
            link = self._ray.link()
            with suppress(WorkerLostError):
                for node_id, address, host_name in link.nodes():
                    if node_id == link.node_id if name == LOCAL else is_called(name, address, host_name):
                        return Site(link, node_id, self._options)
            time.sleep(_RETRY_SECONDS)
