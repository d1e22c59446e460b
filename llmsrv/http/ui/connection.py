"""One tab's WebSocket, which unlike a fetch does not count toward a browser's six connections.

The page sends `NUMBER VERB JSON`, as bytes, since text would take four times the memory while it arrives.
Each answer is a JSON object with that `id`; the last has `done` or `error`.

A `chat` whose number is followed by `.NAME` outlives the connection, and `NUMBER.NAME follow {}` joins it from its
start. The first answer to either is empty. `stop` and `conclude` act on the reply of an open job.
"""

import asyncio
import re
from collections.abc import Awaitable
from contextlib import suppress
from itertools import count
from typing import Annotated

from msgspec import Meta, Struct
from quart import current_app, websocket

from llmsrv.http.api.chats import read_chat
from llmsrv.http.api.fitting import turns_to_drop
from llmsrv.http.api.openai.chat import ChatCompletion, conversation_of
from llmsrv.http.body import take_body
from llmsrv.http.caller import admit, caller, in_worker
from llmsrv.http.current_model import check_started, hold_model, registry
from llmsrv.http.request_log import socket_job
from llmsrv.http.responses import Json, describe_error
from llmsrv.http.ui.kept_replies import KeptReplies, KeptReply, Limits
from llmsrv.http.ui.pdf import pdf_text
from llmsrv.http.ui.rendering import Renderer
from llmsrv.http.ui.replies import tick_seconds, write_reply
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import UnavailableError
from llmsrv.system.fast_json import orjson

PROTOCOL = "llmsrv.page.1"
MOST_JOBS = 32

_HEAD = re.compile(rb"([0-9]{1,9})(?:\.([\w-]{1,64}))? (chat|conclude|fit|follow|pdf|render|stop) ")
_SEND_SECONDS, _REFUSAL_SECONDS = 60, 0.2
_BEAT_SECONDS = 10  # keeps proxies from closing a quiet socket, and lets the page notice a dead one
_GOING_AWAY, _BAD_DATA = 1001, 1003


class _Texts(Struct):
    texts: Annotated[list[str], Meta(max_length=16)]


class _Pdf(Struct):
    data: bytes


class _Shared:
    """What all tabs have in common."""

    def __init__(self) -> None:
        self.renderer = Renderer()
        self.replies = KeptReplies(Limits())
        self._writers: set[asyncio.Task[None]] = set()

    def start(self, reply: KeptReply, body: bytearray) -> None:
        """Writes a reply in a task of its own, which holds its model and its memory."""
        self._writers.add(task := asyncio.create_task(self._write(reply, body)))
        task.add_done_callback(self._writers.remove)

    async def _write(self, reply: KeptReply, body: bytearray) -> None:
        admit(caller().tenant, caller().memory)
        with socket_job("chat", is_routine=False) as job:
            job.stop = reply.abandon
            reply.end(await _outcome(self._generate(reply, body)))
        self.replies.trim()

    async def _generate(self, reply: KeptReply, body: bytearray) -> Json:
        fields, ending = await take_body(body, ChatCompletion), "stopped"
        if model := await _unless_stopped(reply.stop):
            tick = tick_seconds(websocket.remote_addr, model.card.contended_cores)
            ending = await write_reply(fields, model, self.renderer, reply, tick)
        return {"done": {"ending": None if reply.is_abandoned else ending}}


async def _outcome(work: Awaitable[Json]) -> Json:
    try:
        return await work
    except Exception as error:
        return {"error": describe_error(error)}


async def converse() -> None:
    check_started()
    await websocket.accept(subprotocol=PROTOCOL if PROTOCOL in websocket.requested_subprotocols else None)
    if "llmsrv.page" not in current_app.extensions:
        current_app.extensions["llmsrv.page"] = _Shared()
    await _Connection(current_app.extensions["llmsrv.page"]).run()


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
    def __init__(self, shared: _Shared) -> None:
        self._shared = shared
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._followed: dict[int, KeptReply] = {}  # by the job's number
        self._stalled = False

    async def run(self) -> None:
        loops = [asyncio.create_task(self._listen()), asyncio.create_task(self._watch())]
        try:
            done, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (*loops, *self._jobs.values()):
                task.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(websocket.close(*done.pop().result()), 1)

    async def _listen(self) -> tuple[int, str]:
        while True:
            message = await websocket.receive()
            if not isinstance(message, bytes) or not (head := _HEAD.match(message)):
                return _BAD_DATA, "a message must be bytes: a number, a verb and JSON; reload the page"
            number, name, verb = int(head[1]), (head[2] or b"").decode(), head[3].decode()
            if verb in ("stop", "conclude"):
                if reply := self._followed.get(number):
                    (reply.stop if verb == "stop" else reply.end_reasoning).set()
                del reply
            elif number in self._jobs:
                return _BAD_DATA, "a message has the number of one that is still open; reload the page"
            elif len(self._jobs) >= MOST_JOBS:
                # Messages would pile up while this waits for a page that does not read, so it waits only briefly.
                busy = UnavailableError(f"this tab has {MOST_JOBS} requests open; wait for one to end")
                with socket_job(verb, is_routine=False):
                    await self._send(number, {"error": describe_error(busy)}, _REFUSAL_SECONDS)
                if self._stalled:
                    return _GOING_AWAY, "the page stopped reading"
            else:
                body = bytearray(message)
                del body[: head.end()]
                self._jobs[number] = asyncio.create_task(self._job(number, name, verb, body))
                await asyncio.sleep(0)  # the job finds its reply before a `stop` for it is read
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

    async def _job(self, number: int, name: str, verb: str, body: bytearray) -> None:
        admit(caller().tenant, caller().memory)
        # A chat is logged by the task that writes it, which this one only follows.
        with socket_job("follow" if verb == "chat" else verb, is_routine=verb != "pdf"):
            await self._send(number, await _outcome(self._answer(number, name, verb, body)))
        del self._jobs[number]

    async def _answer(self, number: int, name: str, verb: str, body: bytearray) -> Json:
        if verb == "render":
            texts = (await take_body(body, _Texts)).texts
            return {"done": {"html": [await self._shared.renderer.whole(text) for text in texts]}}
        if verb == "pdf":
            data = (await take_body(body, _Pdf)).data
            return {"done": {"text": await in_worker(lambda: pdf_text(data), slow=True)}}
        if verb == "fit":
            fields = await take_body(body, ChatCompletion)
            model = await hold_model()
            conversation = await read_chat(lambda: conversation_of(fields), fields, model, must_fit=False)
            return {"done": {"turns": await in_worker(lambda: turns_to_drop(conversation, fields, model), slow=True)}}
        if verb == "chat" and not name:
            self._shared.start(own := KeptReply(), body)
            try:
                return await self._follow(number, own)
            finally:
                own.stop.set()
        replies, tenant = self._shared.replies, caller().tenant.name
        if verb == "chat":
            self._shared.start(replies.add(tenant, name), body)
        with replies.following(tenant, name) as reply:
            return await self._follow(number, reply, acknowledge=True)

    async def _follow(self, number: int, reply: KeptReply, *, acknowledge: bool = False) -> Json:
        self._followed[number] = reply
        try:
            if acknowledge:
                await self._send(number, {})
            async for news in reply.updates():
                await self._send(number, news)
        finally:
            del self._followed[number]
        assert reply.last
        return reply.last

    async def _send(self, number: int, body: Json, seconds: float = _SEND_SECONDS) -> None:
        try:
            async with asyncio.timeout(seconds):
                await websocket.send(orjson.dumps({"id": number} | body).decode())
        except TimeoutError:
            self._stalled = True
