"""One tab's WebSocket, which unlike a fetch does not count toward a browser's six connections.

The page sends `NUMBER VERB JSON`, as bytes, since text would take four times the memory while it arrives.
Each answer is a JSON object with that `id`; the last has `done` or `error`.
"""

import asyncio
import re
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Annotated

import orjson
from msgspec import Meta, Struct
from quart import current_app, websocket

from llmsrv.http.api.chats import read_chat
from llmsrv.http.api.fitting import turns_to_drop
from llmsrv.http.api.openai.chat import ChatCompletion, conversation_of
from llmsrv.http.body import take_body
from llmsrv.http.caller import admit, caller, in_worker
from llmsrv.http.current_model import check_started, hold_model, registry
from llmsrv.http.responses import Json, describe_error
from llmsrv.http.ui.pdf import pdf_text
from llmsrv.http.ui.rendering import Renderer
from llmsrv.http.ui.replies import stream_reply, tick_seconds
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import UnavailableError

PROTOCOL = "llmsrv.page.1"
MOST_JOBS = 32

_HEAD = re.compile(rb"([0-9]{1,9}) (chat|fit|pdf|render|stop) ")
_SEND_SECONDS, _REFUSAL_SECONDS = 60, 0.2
_BEAT_SECONDS = 10  # keeps proxies from closing a quiet socket, and lets the page notice a dead one
_GOING_AWAY, _BAD_DATA = 1001, 1003


class _Texts(Struct):
    texts: Annotated[list[str], Meta(max_length=16)]


class _Pdf(Struct):
    data: bytes


async def converse() -> None:
    check_started()
    await websocket.accept(subprotocol=PROTOCOL if PROTOCOL in websocket.requested_subprotocols else None)
    if "llmsrv.renderer" not in current_app.extensions:
        current_app.extensions["llmsrv.renderer"] = Renderer()
    await _Connection(current_app.extensions["llmsrv.renderer"]).run()


async def _unless_stopped(stop: asyncio.Event) -> LoadedModel | None:
    """Holds the job's model, or gives None if the user stops the job while that loads."""

    async def watch() -> None:
        await stop.wait()
        limit.reschedule(0)

    with suppress(TimeoutError):
        async with asyncio.timeout(None) as limit:
            watching = asyncio.create_task(watch())
            try:
                return await hold_model()
            finally:
                watching.cancel()
    return None


class _Connection:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._jobs: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._stalled = False

    async def run(self) -> None:
        loops = [asyncio.create_task(self._listen()), asyncio.create_task(self._watch())]
        try:
            done, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (*loops, *(task for task, _ in self._jobs.values())):
                task.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(websocket.close(*done.pop().result()), 1)

    async def _listen(self) -> tuple[int, str]:
        while True:
            message = await websocket.receive()
            if not isinstance(message, bytes) or not (head := _HEAD.match(message)):
                return _BAD_DATA, "a message must be bytes: a number, a verb and JSON; reload the page"
            number, verb = int(head[1]), head[2].decode()
            if verb == "stop":
                if number in self._jobs:
                    self._jobs[number][1].set()
            elif number in self._jobs:
                return _BAD_DATA, "a message has the number of one that is still open; reload the page"
            elif len(self._jobs) >= MOST_JOBS:
                # Messages would pile up while this waits for a page that does not read, so it waits only briefly.
                busy = UnavailableError(f"this tab has {MOST_JOBS} requests open; wait for one to end")
                await self._send(number, {"error": describe_error(busy)}, _REFUSAL_SECONDS)
                if self._stalled:
                    return _GOING_AWAY, "the page stopped reading"
            else:
                stop, body = asyncio.Event(), bytearray(message)
                del body[: head.end()]
                self._jobs[number] = asyncio.create_task(self._job(number, verb, body, stop)), stop
            del message, head  # which may be large, and the next may be long in coming

    async def _watch(self) -> tuple[int, str]:
        """Ends an idle tab's connection once the server is stopping, since a shutdown waits for every connection."""
        for second in count(1):
            await asyncio.sleep(1)
            if self._stalled:
                return _GOING_AWAY, "the page stopped reading"
            if not self._jobs and registry().is_stopping:
                break
            if second % _BEAT_SECONDS == 0:
                await self._send(0, {})
        return _GOING_AWAY, "the server is shutting down"

    async def _job(self, number: int, verb: str, body: bytearray, stop: asyncio.Event) -> None:
        admit(caller().tenant, caller().memory)
        try:
            last = {"done": await self._answer(number, verb, body, stop)}
        except Exception as error:
            last = {"error": describe_error(error)}
        await self._send(number, last)
        del self._jobs[number]

    async def _answer(self, number: int, verb: str, body: bytearray, stop: asyncio.Event) -> Json:
        if verb == "render":
            texts = (await take_body(body, _Texts)).texts
            return {"html": [await self._renderer.whole(text) for text in texts]}
        if verb == "pdf":
            data = (await take_body(body, _Pdf)).data
            return {"text": await in_worker(lambda: pdf_text(data), slow=True)}
        fields = await take_body(body, ChatCompletion)
        if (model := await _unless_stopped(stop)) is None:
            return {"ending": "stopped"}
        if verb == "chat":
            tick = tick_seconds(websocket.remote_addr, model.card.contended_cores)
            return await stream_reply(fields, model, self._renderer, partial(self._send, number), stop, tick)
        conversation = await read_chat(lambda: conversation_of(fields), fields, model, must_fit=False)
        return {"turns": await in_worker(lambda: turns_to_drop(conversation, fields, model), slow=True)}

    async def _send(self, number: int, body: Json, seconds: float = _SEND_SECONDS) -> None:
        try:
            async with asyncio.timeout(seconds):
                await websocket.send(orjson.dumps({"id": number} | body).decode())
        except TimeoutError:
            self._stalled = True
