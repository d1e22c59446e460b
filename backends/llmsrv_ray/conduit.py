"""The connection that carries the front's calls to an actor. Through Ray, each would cost 3 ms of every token.

The actor listens until one peer has proved that it has the key, which reaches it through Ray.
"""

import os
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import TypeAlias

Conduit: TypeAlias = "Connection[bytes, bytes]"

# A challenge of the wrong form fails an assertion in some Pythons.
BROKEN = OSError, EOFError, AuthenticationError, AssertionError

_PROOF_SECONDS = 5


def listen(host: str, key: bytes, answer: Callable[[bytes], bytes], on_end: Callable[[], object]) -> int:
    """Gives the port. Calls are answered in order, on one thread."""
    listener = socket.create_server((host, 0))

    def serve() -> None:
        with listener:
            while not (conduit := _admitted(listener, key)):
                pass
        with conduit, suppress(*BROKEN):
            while True:
                conduit.send_bytes(answer(conduit.recv_bytes()))
        on_end()

    port: int = listener.getsockname()[1]
    threading.Thread(target=serve, name="calls", daemon=True).start()
    return port


def connect(host: str, port: int, key: bytes, seconds: int) -> Conduit:
    """May raise one of BROKEN."""
    return _proved(socket.create_connection((host, port), seconds), key, seconds, answer_challenge, deliver_challenge)


def shut(conduit: Conduit) -> None:
    """Wakes the threads that wait on it. It is not closed under them, or they might go on with another file."""
    with suppress(OSError), socket.socket(fileno=os.dup(conduit.fileno())) as same:
        same.shutdown(socket.SHUT_RDWR)


def _admitted(listener: socket.socket, key: bytes) -> "Conduit | None":
    with suppress(*BROKEN):
        return _proved(listener.accept()[0], key, _PROOF_SECONDS, deliver_challenge, answer_challenge)
    return None


def _proved(peer: socket.socket, key: bytes, seconds: int, *steps: Callable[[Conduit, bytes], None]) -> Conduit:
    with peer:
        peer.settimeout(None)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
        conduit: Conduit = Connection(os.dup(peer.fileno()))
        for step in steps:
            step(conduit, key)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
    return conduit
