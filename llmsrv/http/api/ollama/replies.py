"""Sends the replies of /api/chat and /api/generate, whole or as one JSON object a line."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from quart import Response

from llmsrv.engine.request import Finished, Progress, Request, Update
from llmsrv.http import json_output
from llmsrv.http.api.logprobs import logprobs_json
from llmsrv.http.api.ollama.bodies import WritingFields
from llmsrv.http.api.ollama.names import name_in_reply
from llmsrv.http.api.ollama.output import ChatOutput, Output, TextOutput
from llmsrv.http.caller import caller
from llmsrv.http.responses import Json, json_reply, large_reply, size_of, submit
from llmsrv.http.streams import EventWriter, event_stream
from llmsrv.runtime.loaded_model import LoadedModel

# JSON lets these stand in a string, but the Python client ends a line at each.
_LINE_ENDS = {each.encode(): b"\\u%04x" % ord(each) for each in "\x85\u2028\u2029"}

Layout = Callable[[Output], Json]  # gives the fields in which a route sends its output


def ollama_error_reply(described: Json) -> Response:
    reply = json_reply({"error": described["message"]}, described["code"])
    if described["code"] == 503:
        reply.headers["Retry-After"] = "1"
    return reply


def time_text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def durations() -> Json:
    """Gives the request's time so far, and how much of that it waited for its model."""
    total = time.perf_counter() - caller().admitted_at
    return {"total_duration": _nanoseconds(total), "load_duration": _nanoseconds(caller().loading_seconds)}


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # apps divide by it


def nothing_written(name: str, layout: Layout, reason: str) -> Response:
    """Answers a request that only loads or unloads a model."""
    head = {"model": name, "created_at": time_text(time.time())}
    return json_reply(head | layout(Output()) | {"done": True, "done_reason": reason})


def as_asked(request: Request, body: WritingFields, model: LoadedModel) -> Request:
    """Applies `logprobs` and `shift`."""
    if body.logprobs:
        request = replace(request, logprobs=body.top_logprobs)
    if body.shift:
        return request
    room = max(model.card.context_length - len(request.prompt), 0)
    return replace(request, max_tokens=room if request.max_tokens is None else min(request.max_tokens, room))


@dataclass(frozen=True)
class Writing:
    """A request for the engine, and how its route sends the reply."""

    request: Request
    output: ChatOutput | TextOutput
    layout: Layout
    last_fields: Callable[[Finished], Json] = lambda _: {}


async def answer(writing: Writing, body: WritingFields, model: LoadedModel) -> Response:
    lines = _Lines(writing, name_in_reply(body.model), model)
    reply = submit(model, [writing.request])
    if body.stream:
        return event_stream(reply, lines, None)
    (finished,) = await reply.finished()
    return await large_reply(lambda: lines.last(writing.output.read(finished), finished), size_of(finished))


def _line(body: Json) -> bytes:
    data = json_output.dumps(body)
    if not data.isascii():
        for line_end, escape in _LINE_ENDS.items():
            data = data.replace(line_end, escape)
    return data + b"\n"


class _Lines(EventWriter):
    content_type = "application/x-ndjson"
    comment = b""

    def __init__(self, writing: Writing, name: str, model: LoadedModel) -> None:
        self._writing, self._name, self._tokenizer = writing, name, model.tokenizer

    def encode(self, index: int, update: Update) -> bytes:
        if isinstance(update, Progress):
            return b""
        output = self._writing.output.read(update)
        # Many apps read nothing but the counts in the last line.
        data = b"" if output.is_empty else _line(self._part(output))
        return data + _line(self.last(Output(), update)) if isinstance(update, Finished) else data

    def encode_error(self, described: Json) -> bytes:
        return _line({"error": described["message"]})

    def keep_alive(self) -> bytes:
        return _line(self._part(Output()))

    def held_bytes(self, index: int) -> int:
        return self._writing.output.held_bytes

    def last(self, output: Output, finished: Finished) -> Json:
        return self._part(output) | {
            "done": True,
            "done_reason": "stop" if finished.reason in ("eos", "word") else "length",
            **self._writing.last_fields(finished),
            **durations(),
            "prompt_eval_count": finished.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(finished.prompt_seconds),
            "eval_count": len(finished.tokens),
            "eval_duration": _nanoseconds(finished.generation_seconds),
        }

    def _part(self, output: Output) -> Json:
        part = {"model": self._name, "created_at": time_text(time.time()), **self._writing.layout(output)}
        if output.logprobs:
            part["logprobs"] = logprobs_json(output.logprobs, self._writing.request, self._tokenizer)
        return part | {"done": False}
