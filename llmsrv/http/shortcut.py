"""Writes a token's event straight to its socket.

The usual way through a task, Quart, Hypercorn and h11 costs more than all else that Python does for a token. For a
chunked HTTP/1.1 body none of them keeps any state, so a stream that is idle and not backed up can skip them.
"""

import asyncio
from operator import attrgetter

from hypercorn.typing import ASGISendCallable

SCOPE_KEY = "llmsrv.shortcut"

# From Hypercorn's stream to its protocol, its connection and its transport. ASGI has no way to ask.
_TRANSPORT = attrgetter("__self__.send.__self__.send.__self__.writer.transport")


class Shortcut:
    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport

    @classmethod
    def behind(cls, send: ASGISendCallable) -> "Shortcut | None":
        """None if Hypercorn is built otherwise, and then the usual way serves. A test checks the pinned version."""
        try:
            return cls(_TRANSPORT(send))
        except AttributeError:
            return None

    def is_clear(self) -> bool:
        """If not, the usual way notices a client that has gone or stopped reading."""
        return not (self._transport.get_write_buffer_size() or self._transport.is_closing())

    def write(self, data: bytes) -> None:
        if data:  # an empty chunk would end the body
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
