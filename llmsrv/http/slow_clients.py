"""ASGI middleware that keeps one slow client from harming others, where Hypercorn does not."""

import asyncio
from contextlib import suppress

from hypercorn.typing import (
    ASGIFramework,
    ASGIReceiveCallable,
    ASGIReceiveEvent,
    ASGISendCallable,
    ASGISendEvent,
    Scope,
)

_LATE_BODY_SECONDS = 2
# Hypercorn buffers HTTP/2 output without bound for a client that does not read.
_MOST_HTTP2_STREAM_BYTES = 256 << 20


class _StalledError(Exception):
    pass


class Paced:
    def __init__(self, app: ASGIFramework, timeout: float) -> None:
        self._app = app
        self._timeout = timeout

    async def __call__(self, scope: Scope, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        multiplexed = scope["http_version"] == "2"
        body_arrived, sent = asyncio.Event(), 0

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
            try:
                async with asyncio.timeout(self._timeout):
                    await send(message)
            except TimeoutError:
                raise _StalledError from None

        with suppress(_StalledError):
            await self._app(scope, watch, pace)
        return None
