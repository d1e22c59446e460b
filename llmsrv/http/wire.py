"""JSON bodies, error replies and server-sent events."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import anyio.to_thread
import msgspec
import orjson
from quart import Response, request
from werkzeug.exceptions import HTTPException

from llmsrv.engine.request import Finished, Request, Token
from llmsrv.engine.service import Reply
from llmsrv.errors import NotEnabledError, PromptTooLongError, RequestError, ServerError, UnavailableError
from llmsrv.http.state import Served

log = logging.getLogger(__name__)

MOST_BODY_BYTES = 32 << 20
_INLINE_BYTES = 8 << 10  # work on a smaller body takes less time than handing it to a thread

T = TypeVar("T")
Json = dict[str, Any]


async def read_object() -> Json:
    """The body as JSON whatever its Content-Type, since plain `curl -d` calls it a form."""
    data = await request.get_data(as_text=False)
    try:
        body = orjson.loads(data.removeprefix(b"\xef\xbb\xbf") or b"{}")  # type: ignore[arg-type]
    except orjson.JSONDecodeError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    return body


def checked(body: Json, shape: type[T]) -> T:
    try:
        return msgspec.convert(body, shape)
    except msgspec.ValidationError as error:
        raise RequestError(f"a field is wrong: {error}") from error


async def off_loop(work: Callable[[], T]) -> T:
    """For work that grows with the body, such as tokenizing."""
    small = len(await request.get_data()) <= _INLINE_BYTES
    return work() if small else await anyio.to_thread.run_sync(work)


def json_reply(body: object, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, content_type="application/json; charset=utf-8")


def describe_error(error: Exception) -> Json:
    def described(code: int, kind: str, message: str | None = None, **more: int) -> Json:
        return {"code": code, "message": message or str(error), "type": kind, **more}

    match error:
        case PromptTooLongError():
            return described(400, "exceed_context_size_error", n_prompt_tokens=error.prompt_tokens, n_ctx=error.window)
        case RequestError():
            return described(400, "invalid_request_error")
        case NotEnabledError():
            return described(501, "not_supported_error")
        case UnavailableError():
            return described(503, "unavailable_error")
        case ServerError():
            return described(500, "server_error")
        case HTTPException(code=404 | 405):
            return described(404, "not_found_error", "there is no such route; check the path and the method")
        case HTTPException(code=413):
            return described(413, "invalid_request_error", f"the body is over {MOST_BODY_BYTES >> 20} MiB; send less")
        case HTTPException(code=int(code)) if code < 500:
            return described(code, "invalid_request_error", error.description)
    log.error("a request hit a fault in the server; please report this", exc_info=error)
    return described(500, "server_error", "the server hit an internal fault; its log has the details")


async def error_reply(error: Exception) -> Response:
    described = describe_error(error)
    reply = json_reply({"error": described}, described["code"])
    if described["code"] == 503:
        reply.headers["Retry-After"] = "1"
    return reply


def submit(state: Served, job: Request) -> Reply:
    """The request lives as long as the task that handles this connection, which ends when the client hangs up."""
    reply = state.service.submit(job)
    task = asyncio.current_task()
    assert task
    task.add_done_callback(lambda _: reply.close())
    return reply


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(body)


async def event_stream(reply: Reply, encode: Callable[[Token | Finished], bytes], opening: bytes = b"") -> Response:
    """Waits for the first event, so that a failure before it is a plain HTTP error."""
    first = await reply.next()

    async def chunks() -> AsyncIterator[bytes]:
        current, pending = first, opening
        try:
            while True:
                pending += encode(current)
                if isinstance(current, Finished):
                    break
                if not reply.has_more_ready:  # a reader that fell behind gets one write for all it missed
                    yield pending
                    pending = b""
                current = await reply.next()
        except Exception as error:
            pending += event({"error": describe_error(error)})
        yield pending

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Response(chunks(), content_type="text/event-stream", headers=headers)
