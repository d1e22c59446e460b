"""The connection between `llmsrv worker` and the front, beside Ray's own. When it ends, the worker is gone.

Each message is a line of JSON, and an empty line is a heartbeat. Its first three must stay readable by every version.
"""

import hmac
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from llmsrv_ray.identity import Identity

USUAL_PORT = 8079
HANDSHAKE_SECONDS = 10
BEAT_SECONDS = 1

_MOST_LINE_BYTES = 16 << 10

T = TypeVar("T")


class LineError(Exception):
    """It closed, fell silent, or carried something else."""


@dataclass(frozen=True)
class Greeting:
    llmsrv_front: str  # a challenge


@dataclass(frozen=True)
class Knock:
    challenge: str
    proof: str
    identity: Identity
    host_name: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Answer:
    refusal: str | None = None
    proof: str = ""
    ray_address: str = ""
    silence_seconds: float = HANDSHAKE_SECONDS


@dataclass(frozen=True)
class Note:
    """From the front, something for the worker's log. From the worker, its node's id."""

    text: str


def proof(token: str, role: str, greeting: Greeting, challenge: str) -> str:
    """Shows that one has the token without giving it away, so a worker never hands it to a false front."""
    return hmac.new(token.encode(), f"{role} {greeting.llmsrv_front} {challenge}".encode(), "sha256").hexdigest()


def proves(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())


class Line:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unread = b""
        connection.settimeout(BEAT_SECONDS)

    def send(self, message: object = None) -> None:
        try:
            self._connection.sendall((b"" if message is None else msgspec.json.encode(message)) + b"\n")
        except OSError as error:
            raise LineError("its connection closed") from error

    def receive(self, kind: type[T], silence_seconds: float, *, beats: bool = True) -> T | None:
        """None is a heartbeat. Silence is counted in waits, so that a pause of this process is not taken for one."""
        waits = 0
        while b"\n" not in self._unread:
            if len(self._unread) > _MOST_LINE_BYTES:
                raise LineError("it sent too long a line")
            if waits * BEAT_SECONDS >= silence_seconds:
                raise LineError(f"it was silent for {silence_seconds:g} s")
            waits += 1
            try:
                if not (data := self._connection.recv(_MOST_LINE_BYTES)):
                    raise LineError("its connection closed")
                self._unread += data
            except TimeoutError:
                pass
            except OSError as error:
                raise LineError("its connection closed") from error
        line, _, self._unread = self._unread.partition(b"\n")
        try:
            return None if beats and not line else msgspec.json.decode(line, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise LineError("it sent something other than llmsrv's handshake") from error

    def expect(self, kind: type[T]) -> T:
        message = self.receive(kind, HANDSHAKE_SECONDS, beats=False)
        assert message is not None
        return message

    def close(self) -> None:
        """Any thread may."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
