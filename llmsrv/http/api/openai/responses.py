"""The Responses API: its routes, and what they take."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, to_builtins
from quart import Blueprint, Response
from quart import request as http_request
from werkzeug.exceptions import NotFound

from llmsrv.chat.conversation import Conversation, Message
from llmsrv.http.abilities import check_writes
from llmsrv.http.api.attribution import without_attribution
from llmsrv.http.api.chats import MOST_MESSAGES, ChatFields, count_chat, prepare_chat
from llmsrv.http.api.content import Part
from llmsrv.http.api.fields import Alternatives, Count, ResponseFormat
from llmsrv.http.api.openai.response_events import TOO_LONG, ResponseWriter
from llmsrv.http.api.openai.response_history import History
from llmsrv.http.api.openai.response_items import ItemReader, type_of
from llmsrv.http.api.openai.response_store import callers_responses
from llmsrv.http.api.openai.response_tools import Reference, ResponseTools
from llmsrv.http.api.reasoning import ReasoningOptions
from llmsrv.http.api.reports import Tally
from llmsrv.http.api.toolbox import MOST_DECLARED_TOOLS
from llmsrv.http.body import as_shape, takes
from llmsrv.http.caller import caller, off_loop
from llmsrv.http.responses import Json, error_reply, json_reply, large_reply, size_of, submit
from llmsrv.http.streams import event_stream
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import RequestError
from llmsrv.system.fast_json import orjson

routes = Blueprint("responses", __name__)

_NOT_STORED = "no response with this id is stored; it may have made room for newer ones, so create it again"


class _Text(Struct):
    format: ResponseFormat | None = None


class _Update(Struct):
    text: _Text | None = None
    reasoning: ReasoningOptions | None = None


class CreateResponse(ChatFields, kw_only=True):
    input: str | Annotated[list[Part], Meta(max_length=MOST_MESSAGES)] = field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[Part], Meta(max_length=MOST_DECLARED_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | Reference = "auto"
    parallel_tool_calls: bool = True
    text: _Text | None = None
    top_logprobs: Alternatives = 0
    include: list[str] | None = None
    metadata: dict[str, Any] | None = None
    previous_response_id: str | None = None
    store: bool = True
    conversation: Any = None
    prompt: Any = None
    background: bool = False


def responses_error_reply(described: Json) -> Response:
    """Gives Codex, which alone sends `Originator`, the one code by which it knows that its context is full."""
    if "n_ctx" in described and "Originator" in http_request.headers:
        return json_reply({"error": described | {"code": TOO_LONG}}, described["code"])
    return error_reply(described)


async def _recall(fields: CreateResponse) -> tuple[History, ResponseTools]:
    """Finds what a request refers to in the store, and names its tools."""
    for name in ("conversation", "prompt", "background"):
        if getattr(fields, name):
            raise RequestError(f"`{name}` is not supported; use `previous_response_id`, or send all as `input`")
    if fields.choices > 1:
        raise RequestError("a response has one answer; for `n`, use /v1/chat/completions")
    if fields.input == [] and not fields.previous_response_id:
        raise RequestError("`input` is missing or empty; send a text or at least one item")
    if isinstance(fields.input, list) and "compaction_trigger" in map(type_of, fields.input[-1:]):
        raise RequestError("llmsrv does not compact a chat; ask the model for a summary in a message")
    stored = callers_responses()
    return await off_loop(
        lambda: (History(fields.input, fields.previous_response_id, stored), ResponseTools(fields.tools or []))
    )


def _messages(fields: CreateResponse, history: History, tools: ResponseTools) -> list[Message]:
    """Reads the items, and makes in `fields` and `tools` the changes that they hold."""
    reader = ItemReader(tools)
    for item, where in history.items():
        reader.read(item, where)
        if type_of(item) == "configuration_update":
            update = as_shape(item, _Update, where)
            fields.reasoning, fields.text = update.reasoning or fields.reasoning, update.text or fields.text
    instructions: list[Message] = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    return without_attribution(instructions + reader.messages())


def _conversation(fields: CreateResponse, history: History, tools: ResponseTools) -> Conversation:
    messages = _messages(fields, history, tools)
    choice, shape = tools.choice(fields.tool_choice), fields.text.format if fields.text else None
    return Conversation(
        messages=messages,
        tools=tools.toolbox.tools,
        tool_choice=choice.mode,
        named_tool=choice.named,
        allowed_tools=choice.allowed,
        parallel_tool_calls=fields.parallel_tool_calls,
        schema=shape.answer_schema() if shape else None,
    )


@routes.post("/v1/responses/input_tokens")
@routes.post("/responses/input_tokens")
@takes(CreateResponse)
async def input_tokens(fields: CreateResponse, model: LoadedModel) -> Response:
    """Count the tokens of a response's whole prompt."""
    history, tools = await _recall(fields)
    count = await count_chat(lambda: _conversation(fields, history, tools), fields, model)
    return json_reply({"object": "response.input_tokens", "input_tokens": count})


@routes.get("/v1/responses/<response_id>")
@routes.get("/responses/<response_id>")
async def stored_response(response_id: str) -> Response:
    """Give a stored response again."""
    if http_request.args.get("stream", "").lower() == "true":
        raise RequestError("a stored response cannot be streamed again; leave out `stream`")
    if not (found := callers_responses().get(response_id)):
        raise NotFound(_NOT_STORED)
    _, body = found
    caller().account.charge(2 * len(body), "its reply", "store smaller responses")
    return await large_reply(lambda: orjson.Fragment(body), len(body))


@routes.delete("/v1/responses/<response_id>")
@routes.delete("/responses/<response_id>")
async def delete_response(response_id: str) -> Response:
    """Delete a stored response."""
    if not callers_responses().delete(response_id):
        raise NotFound(_NOT_STORED)
    return json_reply({"id": response_id, "object": "response.deleted", "deleted": True})


@routes.post("/v1/responses")
@routes.post("/responses")
@takes(CreateResponse, check_writes)
async def responses(fields: CreateResponse, model: LoadedModel) -> Response:
    """Answer a chat, in the dialect of OpenAI's Responses API."""
    if fields.max_output_tokens is not None:
        fields.max_tokens = fields.max_output_tokens
    history, tools = await _recall(fields)
    job = await prepare_chat(lambda: _conversation(fields, history, tools), fields, model)
    if fields.store:
        await off_loop(history.prepare_to_store)
    wants_logprobs = fields.top_logprobs or "message.output_text.logprobs" in (fields.include or ())
    logprobs = fields.top_logprobs if wants_logprobs else None
    request = replace(job.request, logprobs=logprobs, post_sampling_probs=False, repeats_logprobs=fields.stream)
    echoed = {
        "instructions": fields.instructions,
        "max_output_tokens": fields.max_output_tokens,
        "tools": tools.usable,
        "tool_choice": to_builtins(fields.tool_choice),
        "parallel_tool_calls": fields.parallel_tool_calls,
        "text": {"format": to_builtins((fields.text and fields.text.format) or ResponseFormat("text"))},
        "metadata": fields.metadata or {},
        "previous_response_id": fields.previous_response_id,
        "store": fields.store,
    }
    writer = ResponseWriter(job._replace(request=request), echoed, model, tools, history, Tally(request, fields))
    reply = submit(model, [request])
    if fields.stream:
        return event_stream(reply, writer, fields.sse_ping_interval)
    (finished,) = await reply.finished()
    return await large_reply(lambda: writer.whole(finished), size_of(finished) + caller().body_bytes)
