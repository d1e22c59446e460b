"""The Messages API: its routes, what they take, and its events."""

import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from quart import Blueprint, Response

from llmsrv.chat.conversation import Conversation, Message, effort_variables
from llmsrv.engine.request import Finished, Progress, Update
from llmsrv.http.abilities import check_writes
from llmsrv.http.api.anthropic.history import ClientTool, Turn, read_tools, read_turns
from llmsrv.http.api.attribution import without_attribution
from llmsrv.http.api.chat_output import Block, BlockReader
from llmsrv.http.api.chats import MOST_MESSAGES, ChatFields, ChatJob, count_chat, prepare_chat
from llmsrv.http.api.content import Parts, text_of
from llmsrv.http.api.fields import Count, Schema, Stops
from llmsrv.http.api.reports import slot_json, timings_json
from llmsrv.http.api.toolbox import MOST_DECLARED_TOOLS
from llmsrv.http.body import takes
from llmsrv.http.responses import Json, error_reply, json_reply, large_reply, size_of, submit
from llmsrv.http.streams import EventWriter, event_stream, named_event
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import RequestError
from llmsrv.system.fast_json import orjson

routes = Blueprint("anthropic", __name__)

_ERROR_TYPES = {400: "invalid_request_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class _OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Schema


class _OutputConfig(Struct):
    format: _OutputFormat | None = None
    effort: str | None = None


class CreateMessage(ChatFields, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MOST_MESSAGES)]
    system: Parts | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[list[ClientTool], Meta(max_length=MOST_DECLARED_TOOLS)] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _OutputFormat | None = None

    @property
    def asked_budget(self) -> int | None:
        budget = self.thinking.budget_tokens if self.thinking else None
        return super().asked_budget if budget is None else budget

    @property
    def reasoning_variables(self) -> dict[str, Any]:
        return super().reasoning_variables | effort_variables(self.output_config.effort if self.output_config else None)


def _conversation(fields: CreateMessage) -> Conversation:
    toolbox = read_tools(fields.tools or [])
    messages: list[Message] = [{"role": "system", "content": text_of(fields.system, "system")}] if fields.system else []
    messages += read_turns(fields.messages, toolbox)
    choice = fields.tool_choice or _ToolChoice("auto")
    if choice.type == "tool" and not choice.name:
        raise RequestError("`tool_choice` has the type tool but no `name`; add it")
    shape = (fields.output_config and fields.output_config.format) or fields.output_format
    return Conversation(
        messages=without_attribution(messages),
        tools=toolbox.tools,
        allowed_tools=toolbox.allowed,
        tool_choice="required" if choice.type in ("any", "tool") else "none" if choice.type == "none" else "auto",
        named_tool=choice.name if choice.type == "tool" else None,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        schema=shape.schema if shape else None,
        variables={"enable_thinking": fields.thinking.type != "disabled"} if fields.thinking else {},
    )


@routes.post("/v1/messages/count_tokens")
@takes(CreateMessage)
async def count_tokens(fields: CreateMessage, model: LoadedModel) -> Response:
    """Count the tokens of a chat's whole prompt."""
    return json_reply({"input_tokens": await count_chat(lambda: _conversation(fields), fields, model)})


@routes.post("/v1/messages")
@takes(CreateMessage, check_writes)
async def messages(fields: CreateMessage, model: LoadedModel) -> Response:
    """Answer a chat, in Anthropic's dialect."""
    if fields.choices > 1:
        raise RequestError("a message has one answer; for `n`, use /v1/chat/completions")
    fields.stop = fields.stop_sequences or fields.stop
    job = await prepare_chat(lambda: _conversation(fields), fields, model)
    # The first event counts cached tokens, which progress tells. The dialect has no log-probabilities.
    job = job._replace(request=replace(job.request, report_progress=fields.stream, logprobs=None))
    reply, writer = submit(model, [job.request]), _MessageWriter(job, model)
    if fields.stream:
        return event_stream(reply, writer, fields.sse_ping_interval)
    (finished,) = await reply.finished()
    return await large_reply(lambda: writer.whole(finished), size_of(finished))


def _own_error(described: Json) -> Json:
    if "n_ctx" in described:  # Claude Code compacts its chat on these words, by as much as the numbers say
        sizes = f"{described['n_prompt_tokens']} tokens > {described['n_ctx'] - 1} maximum"
        described = described | {"message": f"prompt is too long: {sizes}; {described['message']}"}
    return described | {"type": _ERROR_TYPES.get(described["code"], described["type"])}


def anthropic_error_reply(described: Json) -> Response:
    return error_reply(_own_error(described), type="error")


def _block_json(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
        arguments: object = orjson.Fragment(text)  # as written, so that no large number is rounded
    except (msgspec.DecodeError, RecursionError):
        arguments = {}  # the call was cut short, as the stop reason says
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


class _MessageWriter(EventWriter):
    def __init__(self, job: ChatJob, model: LoadedModel) -> None:
        self._reader = BlockReader(job)
        self._prompt_tokens = len(job.request.prompt)
        self._message = {"id": f"msg_{secrets.token_hex(16)}", "type": "message", "role": "assistant"}
        self._message["model"] = model.card.name
        self._begun = False

    def whole(self, finished: Finished) -> Json:
        self._reader.changes(finished)
        content = [_block_json(block, block.text) for block in self._reader.blocks]
        return self._message | {"content": content} | self._stop(finished) | self._totals(finished)

    def encode(self, index: int, update: Update) -> bytes:
        return b"".join(map(named_event, self._events(update)))

    def encode_error(self, described: Json) -> bytes:
        return named_event({"type": "error", "error": _own_error(described)})

    def keep_alive(self) -> bytes:
        return named_event({"type": "ping"})

    def _events(self, update: Update) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            usage = self._usage(update.cached if isinstance(update, Progress) else 0, 0)
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            yield {"type": "message_start", "message": self._message | empty}
        if isinstance(update, Progress):
            return
        for what, block, text, _ in self._reader.changes(update):
            if what == "opened":
                yield {"type": "content_block_start", "index": block.index, "content_block": _block_json(block, "")}
            elif what == "grew":
                kind, name = _DELTAS[block.kind]
                yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}
            else:
                yield {"type": "content_block_stop", "index": block.index}
        if isinstance(update, Finished):
            yield {"type": "message_delta", "delta": self._stop(update)} | self._totals(update)
            yield {"type": "message_stop"}

    def _stop(self, finished: Finished) -> Json:
        reason = {
            "eos": "tool_use" if self._reader.has_calls else "end_turn",
            "word": "stop_sequence",
            "limit": "max_tokens",
            "context": "max_tokens",
        }[finished.reason]
        return {"stop_reason": reason, "stop_sequence": finished.stop_word or None}

    def _totals(self, finished: Finished) -> Json:
        usage = self._usage(finished.cached_tokens, len(finished.tokens))
        totals = {"usage": usage, "timings": timings_json(finished), "tokens_dropped": finished.dropped_tokens}
        return totals | slot_json(finished)

    def _usage(self, cached: int, written: int) -> Json:
        return {
            "input_tokens": self._prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": written,
        }
