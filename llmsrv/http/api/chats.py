"""What the three chat dialects share: a conversation becomes a request, and its updates become deltas."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, structs

from llmsrv.chat.conversation import (
    CallArguments,
    CallStart,
    Content,
    Conversation,
    Delta,
    Message,
    Prepared,
    ReasoningFormat,
)
from llmsrv.engine.request import Finished, Request, Token
from llmsrv.http.api.fields import GenerationFields, Integer, only_schema, to_request
from llmsrv.http.api.prompts import check_length, kept, tokenizing
from llmsrv.http.caller import borrowing, caller, in_worker, off_loop
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import RequestError

MOST_MESSAGES = 1 << 16

_RENDERED_COPIES = 16  # of a body, while a template works on it


class ChatFields(GenerationFields, kw_only=True):
    chat_template_kwargs: Annotated[dict[str, Any], Meta(max_length=256)] | None = None
    reasoning_format: ReasoningFormat | None = None
    thinking_budget_tokens: Integer = -1


def call_message(call_id: str, name: str, arguments: str) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class ChatJob(NamedTuple):
    request: Request
    prepared: Prepared


def render(conversation: Conversation, fields: ChatFields, model: LoadedModel) -> Prepared:
    conversation = replace(conversation, schema=only_schema(conversation.schema, fields.schema))
    if fields.thinking_budget_tokens > 0:
        raise RequestError("`thinking_budget_tokens` may only be -1 or 0; cap the whole reply with `max_tokens`")
    # A grammar holds from the first token, so the template must not open a thought.
    direct = fields.grammar or model.defaults.constraint or fields.thinking_budget_tokens == 0
    unthinking = {"enable_thinking": False} if direct else {}
    variables = unthinking | conversation.variables | (fields.chat_template_kwargs or {})
    with borrowing(_RENDERED_COPIES * caller().body_bytes, "the rendering of its chat", "send less"):
        return model.chat(fields.reasoning_format).prepare(replace(conversation, variables=variables))


def check_said(conversation: Conversation, model: LoadedModel) -> None:
    """Refuses a chat that is far too long before it is rendered. A template may leave out what an assistant said."""
    check_length([each["content"] for each in conversation.messages if each["role"] != "assistant"], model)


def encode_chat(prepared: Prepared, model: LoadedModel, *, must_fit: bool = True) -> list[int]:
    """Turns a prompt into ids. Only the markers that the template wrote become their tokens."""
    with tokenizing([prepared.prompt], model, must_fit=must_fit):
        return model.tokenizer.encode(prepared.prompt, add_special=True, parse_special=False, markers=prepared.markers)


def chat_job(conversation: Conversation, fields: ChatFields, model: LoadedModel) -> ChatJob:
    """Renders and tokenizes a chat. Call it off the event loop, since a template may take seconds."""
    check_said(conversation, model)
    prepared = render(conversation, fields, model)
    if prepared.grammar is not None and fields.grammar:
        raise RequestError("`grammar` cannot be enforced together with tools or a JSON format; send one of them")
    prompt = kept(encode_chat(prepared, model), model)
    # Its schema is in the prepared grammar.
    request = to_request(structs.replace(fields, json_schema=None, response_format=None), model)
    if prepared.grammar is not None:
        if request.constraint:
            raise RequestError("this server enforces a grammar of its own, so it takes no tools and no JSON format")
        request = replace(request, constraint=model.grammars.lark(prepared.grammar))
    visible = request.visible_ids | prepared.visible_ids
    request = replace(request, visible_ids=visible, not_end_ids=prepared.not_end_ids, stop=request.stop + prepared.stop)
    return ChatJob(replace(request.with_tokens(prompt), watch=prepared.watch), prepared)


async def prepare_chat(read: Callable[[], Conversation], fields: ChatFields, model: LoadedModel) -> ChatJob:
    """Makes the job on a thread, where `read` takes the conversation from its dialect."""
    model.check_room(caller().tenant)
    conversation = await off_loop(read)
    compiles = bool(conversation.tools) or conversation.schema is not None or fields.compiles_grammar(model)
    return await in_worker(lambda: chat_job(conversation, fields, model), slow=compiles)


async def count_chat(read: Callable[[], Conversation], fields: ChatFields, model: LoadedModel) -> int:
    """Counts the tokens of a chat's whole prompt, even if they would not fit the context."""
    return await in_worker(lambda: len(encode_chat(render(read(), fields, model), model, must_fit=False)))


class ChoiceReader:
    """Parses one choice, streamed or not."""

    def __init__(self, job: ChatJob) -> None:
        self.has_calls = False
        self._parser = job.prepared.parser()
        self._streamed = job.request.stream

    def read(self, update: Token | Finished) -> list[Delta]:
        if isinstance(update, Token):
            deltas = self._parser.feed(update.text)
        else:
            deltas = self._parser.feed("" if self._streamed else update.text) + self._parser.finish()
        self.has_calls = self.has_calls or CallStart in map(type, deltas)
        return deltas


@dataclass
class Block:
    """A run of one kind of output: an item of a response, or a content block of a message."""

    index: int
    kind: Literal["text", "reasoning", "call"]
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockChange(NamedTuple):
    what: Literal["opened", "grew", "closed"]
    block: Block
    text: str = ""


class BlockReader(ChoiceReader):
    def __init__(self, job: ChatJob) -> None:
        super().__init__(job)
        self.blocks: list[Block] = []

    def changes(self, update: Token | Finished) -> list[BlockChange]:
        changes = []
        for delta in self.read(update):
            if isinstance(delta, CallStart):
                changes += self._open(Block(len(self.blocks), "call", delta.id, delta.name))
                continue
            if not isinstance(delta, CallArguments):
                kind: Literal["text", "reasoning"] = "text" if isinstance(delta, Content) else "reasoning"
                if not self.blocks or self.blocks[-1].kind != kind:
                    changes += self._open(Block(len(self.blocks), kind))
            self.blocks[-1].pieces.append(delta.text)
            changes.append(BlockChange("grew", self.blocks[-1], delta.text))
        if isinstance(update, Finished):
            if not self.blocks:  # clients look for a text even in an empty reply
                changes += self._open(Block(0, "text"))
            changes.append(BlockChange("closed", self.blocks[-1]))
        return changes

    def _open(self, block: Block) -> list[BlockChange]:
        closed = [BlockChange("closed", last) for last in self.blocks[-1:]]
        self.blocks.append(block)
        return [*closed, BlockChange("opened", block)]
