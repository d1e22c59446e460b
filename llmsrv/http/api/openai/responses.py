"""The Responses API: what it takes. It stores nothing, so each request holds its whole conversation."""

from dataclasses import replace
from itertools import compress
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins
from quart import Blueprint, Response

from llmsrv.chat.conversation import Conversation, Message, Tool
from llmsrv.chat.history import paragraphs
from llmsrv.http.api.chats import (
    MOST_MESSAGES,
    MOST_TOOLS,
    ChatFields,
    TextPart,
    call_message,
    prepare_chat,
    text_of,
    usable_tools,
)
from llmsrv.http.api.fields import Alternatives, Count, ResponseFormat, Schema
from llmsrv.http.api.openai.response_events import ResponseWriter
from llmsrv.http.body import takes
from llmsrv.http.caller import caller
from llmsrv.http.responses import large_reply, size_of, submit
from llmsrv.http.streams import event_stream
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import RequestError

routes = Blueprint("responses", __name__)


class _Item(Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[TextPart] | None = None
    summary: list[TextPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[TextPart] | None = None


class _Tool(Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class _NamedTool(Struct):
    type: Literal["function"]
    name: str


class _Text(Struct):
    format: ResponseFormat | None = None


class CreateResponse(ChatFields, kw_only=True):
    input: str | Annotated[list[_Item], Meta(min_length=1, max_length=MOST_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[_Tool], Meta(max_length=MOST_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: _Text | None = None
    top_logprobs: Alternatives = 0
    include: list[str] | None = None
    metadata: dict[str, Any] | None = None
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False


def _messages(fields: CreateResponse) -> list[Message]:
    messages: list[Message] = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    if isinstance(fields.input, str):
        return [*messages, {"role": "user", "content": fields.input}]

    def assistant_turn() -> Message:
        """Gives the assistant's message that an item belongs to, since a template wants reasoning, text and calls in
        one.
        """
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
        return messages[-1]

    for place, item in enumerate(fields.input):
        where = f"input[{place}]"
        if item.type == "function_call":
            if not item.name:
                raise RequestError(f"`{where}` is a function call with no `name`; add it")
            assistant_turn()["tool_calls"].append(call_message(item.call_id or "", item.name, item.arguments or "{}"))
        elif item.type == "function_call_output":
            output = text_of(item.output, f"{where}.output")
            messages.append({"role": "tool", "content": output, "tool_call_id": item.call_id})
        elif item.type == "reasoning":
            thought = text_of(item.content, f"{where}.content") or text_of(item.summary, f"{where}.summary")
            turn = assistant_turn()
            turn["reasoning_content"] = paragraphs(turn["reasoning_content"], thought)
        elif item.role is None or item.content is None:
            raise RequestError(f"`{where}` is a message, so it needs `role` and `content`")
        elif item.role == "assistant":
            turn = assistant_turn()
            turn["content"] = paragraphs(turn["content"], text_of(item.content, f"{where}.content"))
        else:
            role = "system" if item.role == "developer" else item.role
            messages.append({"role": role, "content": text_of(item.content, f"{where}.content")})
    return messages


def _conversation(fields: CreateResponse) -> Conversation:
    for name in ("previous_response_id", "conversation", "prompt", "background"):
        if getattr(fields, name):
            raise RequestError(f"`{name}` needs stored state, and llmsrv keeps none; send the whole chat as `input`")
    if fields.choices > 1:
        raise RequestError("a response has one answer; for `n`, use /v1/chat/completions")
    choice, shape = fields.tool_choice, fields.text.format if fields.text else None
    return Conversation(
        messages=_messages(fields),
        tools=tuple(
            Tool(each.name or "", each.description or "", each.parameters or {}) for each in fields.tools or ()
        ),
        tool_choice=choice if isinstance(choice, str) else "required",
        named_tool=None if isinstance(choice, str) else choice.name,
        parallel_tool_calls=fields.parallel_tool_calls,
        schema=shape.answer_schema() if shape else None,
    )


@routes.post("/v1/responses")
@routes.post("/responses")
@takes(CreateResponse)
async def responses(fields: CreateResponse, model: LoadedModel) -> Response:
    """Answer a chat, in the dialect of OpenAI's Responses API."""
    if fields.max_output_tokens is not None:
        fields.max_tokens = fields.max_output_tokens
    offered = fields.tools or []
    fields.tools = list(compress(offered, usable_tools([tool.type for tool in offered], "function")))
    job = await prepare_chat(lambda: _conversation(fields), fields, model)
    wants_logprobs = fields.top_logprobs or "message.output_text.logprobs" in (fields.include or ())
    logprobs = fields.top_logprobs if wants_logprobs else None
    request = replace(job.request, logprobs=logprobs, post_sampling_probs=False, repeats_logprobs=fields.stream)
    echoed = {
        "instructions": fields.instructions,
        "max_output_tokens": fields.max_output_tokens,
        "tools": to_builtins(fields.tools or []),
        "tool_choice": to_builtins(fields.tool_choice),
        "parallel_tool_calls": fields.parallel_tool_calls,
        "text": {"format": to_builtins((fields.text and fields.text.format) or ResponseFormat("text"))},
        "metadata": fields.metadata or {},
    }
    reply, writer = submit(model, [request]), ResponseWriter(job._replace(request=request), echoed, model)
    if fields.stream:
        return event_stream(reply, writer, fields.sse_ping_interval)
    (finished,) = await reply.finished()
    return await large_reply(lambda: writer.whole(finished), size_of(finished) + caller().body_bytes)
