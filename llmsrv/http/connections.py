"""Accepts connections for Hypercorn, and does what it leaves undone: closing them, and holding back HTTP/2 output.

This is the one file that knows how Hypercorn is built. tests/server/test_connections.py checks the pinned version.
"""

import asyncio
import resource
import socket
import ssl
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import StringIO
from typing import Any, cast

import h2.exceptions
from hypercorn.asyncio.tcp_server import MAX_RECV, TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.h2 import H2Protocol
from hypercorn.typing import ASGIFramework, ASGISendCallable, Scope
from hypercorn.utils import wrap_app

from llmsrv.http.listener import BACKLOG
from llmsrv.http.turns import Turns

_MOST_CONNECTIONS = 8192
_SPARE_FILES = 128  # for the model, slot files, the disk tier and connections that are not counted yet
_HANDSHAKE_SECONDS = 10
_LAST_WRITE_SECONDS = 10
_HTTP2_BUFFER_BYTES = 64 << 10
_STATE_KEY = "llmsrv.connection"


class Connections:
    """Holds the open connections. When there are too many, it closes the one that has waited longest for its client."""

    def __init__(self, app: ASGIFramework, config: Config) -> None:
        self.app, self.config, self.context = wrap_app(app, 0, "asgi"), config, WorkerContext(None)
        # Those that wait for a request or for the rest of one: for their first, and for a later one.
        self.unproven: OrderedDict[Connection, None] = OrderedDict()
        self.proven: OrderedDict[Connection, None] = OrderedDict()
        self.turns = Turns()
        self._tasks: set[asyncio.Task[Any]] = set()

    async def serve(self, listeners: Sequence[socket.socket], until: Callable[[], Awaitable[object]]) -> None:
        """Takes over the sockets. Once `until` returns, it stops listening and waits for open connections."""
        secure = self.config.create_ssl_context()
        handshake = _HANDSHAKE_SECONDS if secure else None
        servers = [
            await asyncio.start_server(
                self._accept, sock=listener, backlog=BACKLOG, ssl=secure, ssl_handshake_timeout=handshake
            )
            for listener in listeners
        ]
        try:
            await until()
        finally:
            for server in servers:
                server.close()
        await self.context.terminated.set()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        files, task = resource.getrlimit(resource.RLIMIT_NOFILE)[0], asyncio.current_task()
        assert task
        most = min(_MOST_CONNECTIONS, max(files // 2, files - _SPARE_FILES)) if files > 0 else _MOST_CONNECTIONS
        if len(self._tasks) >= most and (waiting := max(self.unproven, self.proven, key=len)):
            waiting.popitem(last=False)[0].abort()
        connection = Connection(self, reader, writer)
        self._tasks.add(task)
        self.unproven[connection] = None
        try:
            await self.turns.wait()
            if not writer.is_closing():
                await connection
        finally:
            self._tasks.remove(task)
            connection.waiting_among.pop(connection, None)
            connection.state.clear()


class Connection(TCPServer):
    def __init__(self, everyone: Connections, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(everyone.app, loop, everyone.config, everyone.context, {_STATE_KEY: self}, reader, writer)
        self.transport = writer.transport
        self.watchers: set[Callable[[], None]] = set()  # are called after each read
        self.waiting_among = everyone.unproven
        self._everyone = everyone
        self._working = 0
        self._ended = False

    @staticmethod
    def of(scope: Scope) -> "Connection":
        return cast(Connection, scope["state"][_STATE_KEY])

    def abort(self) -> None:
        self.transport.abort()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Spares the connection while the server owes it a reply."""
        self._working += 1
        self.waiting_among.pop(self, None)
        self.waiting_among = self._everyone.proven
        try:
            yield
        finally:
            self._working -= 1
            if not self._working and not self._ended:
                self.waiting_among[self] = None

    async def drain_stream(self, send: ASGISendCallable) -> None:
        """Waits for an HTTP/2 client to take what its stream has buffered, if that is much."""
        buffer = self._http2.stream_buffers.get(_stream(send).stream_id)
        if buffer and len(buffer.buffer) > _HTTP2_BUFFER_BYTES:
            await buffer.drain()

    async def drop_stream(self, send: ASGISendCallable) -> None:
        """Resets one HTTP/2 stream, or ends the connection if not even that can be sent."""
        protocol, number = self._http2, _stream(send).stream_id
        with suppress(h2.exceptions.ProtocolError):
            protocol.connection.reset_stream(number)
        if buffer := protocol.stream_buffers.get(number):
            protocol.priority.unblock(number)  # so that the sending task finds it closed, and lets it go
            await buffer.close()
            await protocol.has_data.set()
        if self.transport.get_write_buffer_size():
            self.abort()
        else:
            self.transport.write(protocol.connection.data_to_send())

    @staticmethod
    def unfinished_message(send: ASGISendCallable) -> int:
        """Counts the bytes that hold what has arrived of a WebSocket's next message. A character takes four."""
        buffer = _stream(send).buffer
        return int(buffer.length) * (4 if isinstance(buffer.value, StringIO) else 1)

    async def protocol_send(self, event: Event) -> None:
        if not (self._ended and isinstance(event, Updated)):  # which would wait for another request
            await super().protocol_send(event)

    async def _read_data(self) -> None:
        with suppress(OSError, ssl.SSLError):
            while not self.reader.at_eof():
                data = await self.reader.read(MAX_RECV)
                if self in self.waiting_among:
                    self.waiting_among.move_to_end(self)
                if not data.startswith(b"GET "):  # which asks for little, as a health check does
                    await self._everyone.turns.wait()
                await self.protocol.handle(RawData(data))
                for watcher in list(self.watchers):
                    watcher()
        self._ended = True
        await self.protocol.handle(Closed())
        await self.idle_task.stop()

    async def _initiate_server_close(self) -> None:
        await super()._initiate_server_close()
        self._abort_unless_read()

    async def _close(self) -> None:
        self._abort_unless_read()
        await super()._close()

    def _abort_unless_read(self) -> None:
        """Bounds the wait of a socket that closes only once its client has taken the last of its output."""
        if self.transport.get_write_buffer_size():
            self.loop.call_later(_LAST_WRITE_SECONDS, self.transport.abort)

    @property
    def _http2(self) -> H2Protocol:
        assert isinstance(self.protocol.protocol, H2Protocol)
        return self.protocol.protocol


def _stream(send: ASGISendCallable) -> Any:
    """Finds Hypercorn's object for one request, which ASGI has no way to ask for."""
    return cast(Any, send).__self__
