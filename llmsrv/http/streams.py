"""Streams, of server-sent events in most dialects: a reply's updates as they come, and keep-alives while none does."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from functools import partial

from quart import Response, current_app, request

from llmsrv.engine.request import Token, Update
from llmsrv.engine.service.reply import Reply
from llmsrv.http import json_output
from llmsrv.http.caller import in_worker, off_loop
from llmsrv.http.direct_write import SCOPE_KEY, DirectWrite
from llmsrv.http.responses import CHUNK_BYTES, Json, describe_error, size_of, sliced

PING_SECONDS = "llmsrv.ping_seconds"
DONE = b"data: [DONE]\n\n"

_MOST_DIRECT_ALTERNATIVES = 20
_MOST_INLINE_HELD_BYTES = 1 << 18  # a few milliseconds of work
_MOST_GATHERED_BYTES = 1 << 16
_MOST_GATHERING_SECONDS = 0.02


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % json_output.dumps(body)


def named_event(body: Json) -> bytes:
    return b"event: %b\n%b" % (body["type"].encode(), event(body))


def named_event_chunks(body: Json) -> Iterator[bytes]:
    yield b"event: %b\ndata: " % body["type"].encode()
    yield from filter(None, json_output.chunks(body, CHUNK_BYTES))
    yield b"\n\n"


class EventWriter(ABC):
    """Writes one reply's events in a dialect."""

    content_type = "text/event-stream"
    comment = b":\n\n"  # which clients pass over

    @abstractmethod
    def encode(self, index: int, update: Update) -> bytes:
        """Writes an update of the request with this index. It may come to nothing."""

    def encode_error(self, described: Json) -> bytes:
        return event({"error": described})

    def keep_alive(self) -> bytes:
        """Writes an event that says nothing new, if the dialect has one, since some clients do not count comments."""
        return b""

    def held_bytes(self, index: int) -> int:
        """Estimates what it has kept back of a request's earlier updates, and may write with the next."""
        return 0

    def closing_events(self) -> Iterator[bytes] | None:
        """Gives last events that are too large to make at once. They are made as the client reads, off the loop."""
        return None


def event_stream(reply: Reply, writer: EventWriter, ping_seconds: int | None) -> Response:
    """Streams a reply. Its headers go at once, so whatever can be known to be wrong must have been refused by now."""
    stream = _Stream(reply, writer, current_app.extensions[PING_SECONDS] if ping_seconds is None else ping_seconds)
    # `chunks` waits only once the headers and all before are sent, so the order holds.
    if isinstance(direct_write := request.scope.get(SCOPE_KEY), DirectWrite):
        reply.direct_write = partial(stream.take, direct_write)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Response(stream.chunks(), content_type=writer.content_type, headers=headers)


class _Stream:
    def __init__(self, reply: Reply, writer: EventWriter, ping_seconds: int) -> None:
        self._reply, self._writer, self._ping_seconds = reply, writer, ping_seconds
        self._written_at = time.monotonic()

    def take(self, direct_write: DirectWrite, index: int, token: Token) -> bool:
        """Writes a token straight to the socket, if that is quick."""
        if token.logprobs and (
            len(token.logprobs.alternatives) > _MOST_DIRECT_ALTERNATIVES or self._settled_bytes(index, token)
        ):
            return False
        if not direct_write.is_clear():
            return False
        if data := self._writer.encode(index, token):
            direct_write.write(data)
            self._written_at = time.monotonic()
        return True

    async def chunks(self) -> AsyncIterator[bytes]:
        reply, pending = self._reply, b""
        try:
            while not reply.done:
                # A reader that fell behind gets few writes for all it missed.
                if pending and not self._may_gather(pending):
                    for chunk in sliced(pending):
                        yield chunk
                    pending, self._written_at = b"", time.monotonic()
                pending += await self._following()
            closing = self._writer.closing_events()
            while closing and (more := await in_worker(partial(next, closing, b""), size=CHUNK_BYTES)):
                yield pending + more
                pending = b""
        except Exception as error:
            reply.close()
            pending += self._writer.encode_error(describe_error(error))
        for chunk in sliced(pending):
            yield chunk

    def _may_gather(self, pending: bytes) -> bool:
        is_recent = time.monotonic() - self._written_at < _MOST_GATHERING_SECONDS
        return self._reply.has_more_ready and len(pending) <= _MOST_GATHERED_BYTES and is_recent

    def _settled_bytes(self, index: int, update: Update) -> int:
        """Estimates what an update may let go of, if that is worth the wait for a thread."""
        held = 0 if isinstance(update, Token) and not update.text else self._writer.held_bytes(index)
        return held if held > _MOST_INLINE_HELD_BYTES else 0

    async def _following(self) -> bytes:
        """Waits for the next update and writes it, or writes a keep-alive if one is due first."""
        while self._ping_seconds > 0 and not self._reply.has_more_ready:
            if (left := self._written_at + self._ping_seconds - time.monotonic()) <= 0:
                return self._writer.comment + await off_loop(self._writer.keep_alive)
            await self._reply.wait(left)
        index, update = await self._reply.next()
        if isinstance(update, Token) and not update.logprobs:
            return self._writer.encode(index, update)
        size = size_of(update) + self._settled_bytes(index, update)
        return await off_loop(lambda: self._writer.encode(index, update), size=size)
