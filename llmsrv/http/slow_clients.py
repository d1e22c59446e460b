"""ASGI middleware that keeps one slow client from harming others, where Hypercorn does not."""

import asyncio
import time
from contextlib import closing, suppress
from typing import cast

from hypercorn.typing import (
    ASGIFramework,
    ASGIReceiveCallable,
    ASGIReceiveEvent,
    ASGISendCallable,
    ASGISendEvent,
    Scope,
)

from llmsrv.http.shortcut import SCOPE_KEY, Shortcut

_LATE_BODY_SECONDS = 2
# Hypercorn buffers HTTP/2 output without bound for a client that does not read.
_MOST_HTTP2_STREAM_BYTES = 256 << 20


class _StalledError(Exception):
    pass


class _Watchdog:
    """Ends a write that takes too long. One timer serves them all, since one for each would slow every token."""

    def __init__(self, send: ASGISendCallable, seconds: float) -> None:
        self._send = send
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._writer: asyncio.Task[object] | None = None
        self._deadline = 0.0
        self._expired = False

    async def send(self, message: ASGISendEvent) -> None:
        self._writer = writer = asyncio.current_task(self._loop)
        self._deadline = time.monotonic() + self._seconds
        self._timer = self._timer or self._loop.call_later(self._seconds, self._check)
        try:
            await self._send(message)
        except asyncio.CancelledError:
            if self._expired and writer and not writer.uncancel():
                raise _StalledError from None
            raise
        finally:
            self._writer = None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        self._timer = None
        if self._writer and (left := self._deadline - time.monotonic()) > 0:
            self._timer = self._loop.call_later(left, self._check)
        elif self._writer:
            self._expired = True
            self._writer.cancel()


class Paced:
    def __init__(self, app: ASGIFramework, timeout: float) -> None:
        self._app = app
        self._timeout = timeout

    async def __call__(self, scope: Scope, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if scope["http_version"] == "1.1":
            cast(dict[str, object], scope)[SCOPE_KEY] = Shortcut.behind(send)
        multiplexed = scope["http_version"] == "2"
        body_arrived, sent, watchdog = asyncio.Event(), 0, _Watchdog(send, self._timeout)

        async def watch() -> ASGIReceiveEvent:
            message = await receive()
            if not message.get("more_body"):
                body_arrived.set()
            return message

        async def pace(message: ASGISendEvent) -> None:
            nonlocal sent
            # A reply that overtakes the body breaks the client's upload, and on HTTP/2 its other streams too.
            if message["type"] == "http.response.start" and not body_arrived.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(body_arrived.wait(), self._timeout if multiplexed else _LATE_BODY_SECONDS)
            if message["type"] == "http.response.body" and message["body"]:
                if multiplexed and sent > _MOST_HTTP2_STREAM_BYTES:
                    raise _StalledError
                sent += len(message["body"])
            await watchdog.send(message)

        with suppress(_StalledError), closing(watchdog):
            await self._app(scope, watch, pace)
        return None
