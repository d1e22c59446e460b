"""JSON replies, error replies and server-sent events."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import orjson
from quart import Response, request
from werkzeug.exceptions import HTTPException

from llmsrv.engine.reply import Reply
from llmsrv.engine.request import Request, Token, Update
from llmsrv.errors import NotEnabledError, PromptTooLongError, RequestError, ServerError, UnavailableError
from llmsrv.http.body import MOST_BODY_BYTES
from llmsrv.http.shortcut import SCOPE_KEY, Shortcut
from llmsrv.http.state import Served

log = logging.getLogger(__name__)

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
_KINDS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


def json_reply(body: object, status: int = 200) -> Response:
    data = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(data, status, content_type="application/json; charset=utf-8")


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
        case HTTPException(code=404 | 405) if error.description == type(error).description:
            return described(404, "not_found_error", "there is no such route; check the path and the method")
        case HTTPException(code=413):
            return described(413, "invalid_request_error", f"the body is over {MOST_BODY_BYTES >> 20} MiB; send less")
        case HTTPException(code=int(code)) if code < 500:
            return described(code, _KINDS.get(code, "invalid_request_error"), error.description)
    log.error("a request hit a fault in the server; please report this", exc_info=error)
    return described(500, "server_error", "the server hit an internal fault; its log has the details")


def error_reply(described: Json, **beside: str) -> Response:
    reply = json_reply({**beside, "error": described}, described["code"])
    if described["code"] == 503:
        reply.headers["Retry-After"] = "1"
    return reply


def submit(state: Served, requests: list[Request]) -> Reply:
    """The requests live as long as the task that handles this connection, which ends when the client hangs up."""
    reply = state.service.submit(requests)
    if log.isEnabledFor(logging.DEBUG):
        log.debug("prompt %r", state.tokenizer.decode(requests[0].prompt))
    task = asyncio.current_task()
    assert task
    task.add_done_callback(lambda _: reply.close())
    return reply


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(body)


def named_event(body: Json) -> bytes:
    return b"event: %b\n%b" % (body["type"].encode(), event(body))


def _error_event(described: Json) -> bytes:
    return event({"error": described})


async def event_stream(
    reply: Reply, encode: Callable[[int, Update], bytes], on_error: Callable[[Json], bytes] = _error_event
) -> Response:
    """Waits for the first update, so that a failure before it is a plain HTTP error."""
    first = await reply.next()

    def take(shortcut: Shortcut, index: int, token: Token) -> bool:
        if is_clear := shortcut.is_clear():
            shortcut.write(encode(index, token))
        return is_clear

    # `chunks` waits only once the headers and all before are sent, so the order holds.
    if isinstance(shortcut := request.scope.get(SCOPE_KEY), Shortcut):
        reply.shortcut = partial(take, shortcut)

    async def chunks() -> AsyncIterator[bytes]:
        pending = b""
        try:
            pending = encode(*first)
            while not reply.done:
                # A reader that fell behind gets few writes for all it missed.
                if pending and (not reply.has_more_ready or len(pending) > 1 << 16):
                    yield pending
                    pending = b""
                pending += encode(*await reply.next())
        except Exception as error:
            reply.close()
            pending += on_error(describe_error(error))
        yield pending

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Response(chunks(), content_type="text/event-stream", headers=headers)
