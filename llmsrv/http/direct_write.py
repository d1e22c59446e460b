"""Writes a token's event straight to its socket.

The usual way through a task, Quart, Hypercorn and h11 costs more than all else that Python does for a token. For a
chunked HTTP/1.1 body none of them keeps any state, so a stream that is idle and not backed up can skip them.
"""

import asyncio

SCOPE_KEY = "llmsrv.shortcut"


class DirectWrite:
    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport

    def is_clear(self) -> bool:
        """Says whether the socket takes a write now. If not, the usual way notices a client that is gone or slow."""
        return not (self._transport.get_write_buffer_size() or self._transport.is_closing())

    def write(self, data: bytes) -> None:
        if data:  # an empty chunk would end the body
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
