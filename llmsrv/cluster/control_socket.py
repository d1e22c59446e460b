"""Connects `llmsrv worker` with the front. When this connection ends, the worker is gone.

Ray cannot do this job: a worker gets Ray's keys here, after both ends have checked the token and their versions, and
before it has a node. The heartbeat then tells it when to free its memory and join again.

Each message is a line of JSON, and an empty line is a heartbeat. Only the greeting is sent before TLS starts.
The first three must stay readable by every version.
"""

import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import msgspec

from llmsrv.cluster.certificates import SALT_BYTES, Credentials
from llmsrv.cluster.identity import Identity
from llmsrv.cluster.tls import TlsStream

USUAL_PORT = 8079
HANDSHAKE_SECONDS = 10
BEAT_SECONDS = 1

WRONG_TOKEN = "its token is not the front's; give it the front's with --rpc-token-file"

_MOST_LINE_BYTES = 16 << 10

T = TypeVar("T")


class ControlSocketError(Exception):
    """The connection closed, fell silent, or carried something else."""


@dataclass(frozen=True)
class Greeting:
    llmsrv_front: Annotated[str, msgspec.Meta(pattern=rf"\A[0-9a-f]{{{2 * SALT_BYTES}}}\Z")]  # the salt for the token
    tls: bool = False


@dataclass(frozen=True)
class JoinRequest:
    identity: Identity
    host_name: str
    address: str  # at which its node will be
    options: dict[str, Any]


@dataclass(frozen=True)
class JoinAnswer:
    refusal: str | None = None
    ray_address: str = ""
    ray_token: str = field(default="", repr=False)
    ray_credentials: Credentials | None = None
    silence_seconds: float = HANDSHAKE_SECONDS


@dataclass(frozen=True)
class Note:
    """The front sends text for the worker's log in this, and the worker sends its node's id."""

    text: str


class ControlSocket:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._connection: socket.socket | TlsStream = connection
        self._unread = b""
        connection.settimeout(BEAT_SECONDS)

    def start_tls(self, settings: ssl.SSLContext) -> None:
        """Encrypts all that follows, or raises OSError."""
        self._unread = b""  # or bytes that anyone sent would pass for the other end's
        self._connection = TlsStream(self._socket, settings, HANDSHAKE_SECONDS)

    def send(self, message: object = None) -> None:
        try:
            self._connection.sendall((b"" if message is None else msgspec.json.encode(message)) + b"\n")
        except OSError as error:
            raise ControlSocketError("its connection closed") from error

    def receive(self, kind: type[T], silence_seconds: float, *, beats: bool = True) -> T | None:
        """Gives the next message, or None for a heartbeat.

        Silence is counted in waits, so that a pause of this process is not taken for it.
        """
        waits, room = 0, memoryview(bytearray(_MOST_LINE_BYTES))
        while b"\n" not in self._unread:
            if len(self._unread) > _MOST_LINE_BYTES:
                raise ControlSocketError("it sent too long a line")
            if waits * BEAT_SECONDS >= silence_seconds:
                raise ControlSocketError(f"it was silent for {silence_seconds:g} s")
            waits += 1
            try:
                if not (count := self._connection.recv_into(room)):
                    raise ControlSocketError("its connection closed")
                self._unread += room[:count]
            except TimeoutError:
                pass
            except OSError as error:
                raise ControlSocketError("its connection closed") from error
        line, _, self._unread = self._unread.partition(b"\n")
        try:
            return None if beats and not line else msgspec.json.decode(line, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ControlSocketError("it sent something other than llmsrv's handshake") from error

    def expect(self, kind: type[T]) -> T:
        message = self.receive(kind, HANDSHAKE_SECONDS, beats=False)
        assert message is not None
        return message

    def shut(self) -> None:
        """Ends the connection, from any thread."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
