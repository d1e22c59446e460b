"""Carries the front's calls to an actor, beside Ray.

Every token waits for one call to each worker, and a call through Ray takes several times as long as one on this socket.
`python -m benchmarks.cluster MODEL --round-trip` measures both.

Each end makes an authority for this one connection, and only their certificates pass through Ray. The actor listens
until the holder of the front's has connected.
"""

import socket
import ssl
import struct
import threading
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import psutil

from llmsrv.cluster import tls
from llmsrv.cluster.certificates import Authority, Credentials
from llmsrv.cluster.codec import MessageError
from llmsrv.graph import Bytes

BROKEN = OSError, MessageError

# A slot's KV is one message, so the limit is what this machine could hold.
MOST_MESSAGE_BYTES = psutil.virtual_memory().total

_LENGTH = struct.Struct("<Q")
_HANDSHAKE_SECONDS = 5


class ActorSocket:
    """Carries whole messages. One thread at a time may send, while another receives. Both may raise one of BROKEN."""

    def __init__(self, connection: socket.socket, settings: ssl.SSLContext, seconds: float) -> None:
        self._connection = connection
        self._closing = threading.Lock()
        connection.settimeout(None)
        try:
            self._stream = tls.TlsStream(connection, settings, seconds)
        except OSError:
            connection.close()
            raise

    def send(self, message: bytes) -> None:
        view, first = memoryview(message), tls.PIECE_BYTES - _LENGTH.size
        self._stream.sendall(_LENGTH.pack(len(message)) + view[:first])  # so that a small one is one packet
        self._stream.sendall(view[first:])

    def receive(self) -> Bytes:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size).data)
        if length > MOST_MESSAGE_BYTES:
            raise MessageError(f"a message of {length} bytes is larger than this machine's memory")
        return self._read(length)

    def shut(self) -> None:
        """Wakes the threads that wait on it. It is not closed under them, or they might go on with another file."""
        with self._closing, suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Frees the socket. No thread may be in `send` or `receive`."""
        with self._closing:
            self._connection.close()

    def _read(self, length: int) -> Bytes:
        data = np.empty(length, np.uint8)
        room = data.data
        while room:
            if not (count := self._stream.recv_into(room)):
                raise ConnectionResetError("its connection closed")
            room = room[count:]
        return data


def listen(host: str, front: str, answer: Callable[[Bytes], bytes], on_end: Callable[[], object]) -> tuple[int, str]:
    """Takes the certificate of the front's authority, and gives a port and that of this end's.

    Calls are answered in order, on one thread.
    """
    own = Authority().issue()
    settings = tls.context(own, front, is_server=True)
    listener = socket.create_server((host, 0))

    def serve() -> None:
        with listener:
            while not (front_socket := _admitted(listener, settings)):
                pass
        try:
            with suppress(*BROKEN):
                while True:
                    front_socket.send(answer(front_socket.receive()))
        finally:
            front_socket.close()
            on_end()

    port: int = listener.getsockname()[1]
    threading.Thread(target=serve, name="calls", daemon=True).start()
    return port, own.authority


def connect(host: str, port: int, own: Credentials, actor: str, seconds: float) -> ActorSocket:
    """Connects to the end that gave the certificate `actor`. It may raise one of BROKEN."""
    settings = tls.context(own, actor, is_server=False)
    return ActorSocket(socket.create_connection((host, port), seconds), settings, seconds)


def _admitted(listener: socket.socket, settings: ssl.SSLContext) -> ActorSocket | None:
    with suppress(*BROKEN):
        return ActorSocket(listener.accept()[0], settings, _HANDSHAKE_SECONDS)
    return None
