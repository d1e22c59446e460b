"""Runs TLS 1.3 on a connected socket, with a certificate at both ends.

An SSLSocket must not be read and written by two threads at once. Here OpenSSL works on buffers in memory under a lock,
and the waiting on the socket is done outside it.
"""

import socket
import ssl
import threading
import time
from contextlib import suppress

from llmsrv.cluster.certificates import Credentials, private_file

PIECE_BYTES = 128 << 10


def context(own: Credentials, trusted: str, *, is_server: bool) -> ssl.SSLContext:
    """Makes the settings for an end that accepts only what the authority with the `trusted` certificate signed."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.check_hostname = False  # the authority signs for this link alone
    made.verify_mode = ssl.CERT_REQUIRED
    made.load_verify_locations(cadata=trusted)
    with private_file(own.key + own.certificate) as path:
        made.load_cert_chain(path)
    if is_server:
        made.num_tickets = 0
    return made


class TlsStream:
    """Encrypts a socket. One thread may receive while others send, and every failure is an OSError."""

    def __init__(self, connection: socket.socket, settings: ssl.SSLContext, seconds: float) -> None:
        """Shakes hands, within this many seconds in all. The socket keeps its own timeout for later calls."""
        self._connection = connection
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = settings.wrap_bio(self._incoming, self._outgoing, settings.protocol == ssl.PROTOCOL_TLS_SERVER)
        self._state = threading.Lock()
        self._sending = threading.Lock()  # records must leave in the order in which they were made
        self._arrived = memoryview(bytearray(PIECE_BYTES))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        usual = connection.gettimeout()
        self._shake_hands(time.monotonic() + seconds)
        connection.settimeout(usual)

    def sendall(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        with self._sending:
            for start in range(0, len(view), PIECE_BYTES):
                with self._state:
                    self._tls.write(view[start : start + PIECE_BYTES])
                    records = self._outgoing.read()
                self._connection.sendall(records)

    def recv_into(self, room: memoryview) -> int:
        """Waits for some bytes, and gives their count. It is 0 once the other end has closed."""
        while True:
            with self._state:
                if self._tls.pending() or self._incoming.pending:
                    try:
                        count: int = self._tls.read(min(len(room), PIECE_BYTES), room)  # type: ignore[assignment]
                    except ssl.SSLWantReadError:
                        pass
                    else:
                        return count
            if not self._take_in():
                return 0

    def _take_in(self) -> int:
        count = self._connection.recv_into(self._arrived)
        with self._state:
            self._incoming.write(self._arrived[:count])
        return count

    def _shake_hands(self, deadline: float) -> None:
        while (seconds := deadline - time.monotonic()) > 0:
            self._connection.settimeout(seconds)
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                self._connection.sendall(self._outgoing.read())
                if not self._take_in():
                    raise ConnectionResetError("its connection closed") from None
            except ssl.SSLError:
                with suppress(OSError):
                    self._connection.sendall(self._outgoing.read())  # the alert that tells the other end why
                raise
            else:
                return self._connection.sendall(self._outgoing.read())
        raise TimeoutError("timed out")
