"""Defines the socket pair between llmsrv and a child process that runs Ray, and the messages on it."""

from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from llmsrv.cluster.certificates import Credentials
from llmsrv.cluster.codec import pack, unpack

_MOST_BYTES = 16 << 20

T = TypeVar("T")
Verb = Literal["spawn", "kill", "nodes", "ping", "listen"]


@dataclass(frozen=True)
class NodeOrder:
    own_address: str | None  # None starts no node, and uses the one that the cluster has on this machine
    cluster_address: str | None  # None starts a cluster
    token: str | None = field(repr=False)  # Ray's own; None is wherever Ray looks for it
    credentials: Credentials | None = None  # for Ray's TLS; None is as the environment says


class Start(NamedTuple):
    """The parent sends this first. The token and the credentials come by the environment."""

    own_address: str | None
    cluster_address: str | None
    folder: Path


class Started(NamedTuple):
    """The child sends this first."""

    failure: str | None
    node_id: str = ""
    cluster_address: str = ""


class Request(NamedTuple):
    verb: Verb
    actor: int | None
    number: int
    argument: str


class Reply(NamedTuple):
    number: int
    failure: str | None
    answer: bytes  # JSON


class Pipe:
    """Carries messages. Its calls raise EOFError or OSError once the other end has gone."""

    def __init__(self, descriptor: int) -> None:
        self._connection: Connection[bytes, bytes] = Connection(descriptor)

    def send(self, message: Start | Started | Request | Reply) -> None:
        self._connection.send_bytes(pack(message))

    def receive(self, kind: type[T]) -> T:
        message: T = unpack(self._connection.recv_bytes(_MOST_BYTES), kind)
        return message

    def poll(self, seconds: float | None) -> bool:
        return self._connection.poll(seconds)

    def close(self) -> None:
        self._connection.close()
