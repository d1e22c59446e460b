"""What the three chat dialects share: a conversation becomes a request."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, json, structs

from llmsrv.chat.conversation import (
    Conversation,
    Message,
    Prepared,
    ReasoningFormat,
)
from llmsrv.chat.verbatim import VerbatimParser
from llmsrv.engine.prompt import Prompt
from llmsrv.engine.request import Request
from llmsrv.engine.request_memory import Account
from llmsrv.formats.tokenizer.tokenizer import Tokenizer
from llmsrv.http.api.chat_images import read_with_images
from llmsrv.http.api.fields import only_schema, to_request, with_first_token
from llmsrv.http.api.image_prompts import encode_marked
from llmsrv.http.api.prompts import check_length, kept, tokenizing
from llmsrv.http.api.reasoning import ReasoningFields, budget_of, reasoning_rules
from llmsrv.http.api.sections import sections_of
from llmsrv.http.caller import borrowing, caller, in_worker, off_loop
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import RequestError

MOST_MESSAGES = 1 << 16

_RENDERED_COPIES = 16  # of a body, while a template works on it
_SMALL_BODY_BYTES = 1 << 20


class ChatFields(ReasoningFields, kw_only=True):
    chat_template_kwargs: Annotated[dict[str, Any], Meta(max_length=256)] | None = None
    reasoning_format: ReasoningFormat | None = None


def call_message(call_id: str, name: str, arguments: str) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class ChatJob(NamedTuple):
    request: Request
    prepared: Prepared
    tokenizer: Tokenizer
    account: Account


def _asked_variables(conversation: Conversation, fields: ChatFields) -> dict[str, Any]:
    return fields.reasoning_variables | conversation.variables | (fields.chat_template_kwargs or {})


def render(conversation: Conversation, fields: ChatFields, model: LoadedModel) -> Prepared:
    conversation = replace(conversation, schema=only_schema(conversation.schema, fields.schema))
    asked = _asked_variables(conversation, fields)
    # A grammar holds from the first token, so the template must not open a thought.
    direct = fields.grammar or model.defaults.constraint or budget_of(fields, asked, model) == 0
    unthinking = {"enable_thinking": False} if direct else {}
    variables = unthinking | asked
    if conversation.continues is None and not model.card.prefill_assistant:
        conversation = replace(conversation, continues=False)
    with borrowing(
        _RENDERED_COPIES * _rendered_bytes(conversation, variables), "the rendering of its chat", "send less"
    ):
        return model.chat(fields.reasoning_format).prepare(replace(conversation, variables=variables))


def _rendered_bytes(conversation: Conversation, variables: dict[str, Any]) -> int:
    """Estimates how much of the body a template gets, which is little where the body is mostly pictures."""
    if (size := caller().body_bytes) <= _SMALL_BODY_BYTES:
        return size
    return min(size, len(json.encode([conversation.messages, conversation.tools, variables])))


def check_said(conversation: Conversation, model: LoadedModel) -> None:
    """Refuses a chat that is far too long before it is rendered. A template may leave out what an assistant said."""
    check_length([each["content"] for each in conversation.messages if each["role"] != "assistant"], model)


def encode_chat(prepared: Prepared, model: LoadedModel, *, must_fit: bool = True) -> Prompt:
    """Turns a prompt into ids and images, under no root yet. Only the template's markers become their tokens."""
    with tokenizing([prepared.prompt], model, must_fit=must_fit):
        if prepared.images:
            return encode_marked(prepared.prompt, prepared.markers, prepared.images, model)
        tokens = model.tokenizer.encode(
            prepared.prompt, add_special=True, parse_special=False, markers=prepared.markers
        )
    return Prompt(tokens)


def chat_job(conversation: Conversation, fields: ChatFields, model: LoadedModel) -> ChatJob:
    """Renders and tokenizes a chat. Call it off the event loop, since a template may take seconds."""
    check_said(conversation, model)
    prepared = render(conversation, fields, model)
    if prepared.only_bars_calls and (fields.grammar or model.defaults.constraint):
        prepared = replace(prepared, grammar=None)
    if prepared.grammar is not None and fields.grammar:
        raise RequestError("`grammar` cannot be enforced together with tools or a JSON format; send one of them")
    prompt = encode_chat(prepared, model)
    prompt = replace(prompt, tokens=kept(prompt.tokens, model))
    # Its schema is in the prepared grammar.
    request = to_request(
        structs.replace(fields, json_schema=None, response_format=None, reasoning_budget_tokens=-1), model
    )
    if prepared.grammar is not None:
        if request.constraint:
            raise RequestError("this server enforces a grammar of its own, so it takes no tools and no JSON format")
        request = replace(request, constraint=model.grammars.lark(prepared.grammar))
    visible = request.visible_ids | prepared.visible_ids
    request = replace(request, visible_ids=visible, not_end_ids=prepared.not_end_ids, watch=prepared.watch)
    budget = budget_of(fields, _asked_variables(conversation, fields), model)
    if model.card.parses_chats:
        prepared, raw_stops = replace(prepared, parser=partial(prepared.parser, request.stop)), prepared.stop
    else:
        prepared = replace(prepared, parser=partial(VerbatimParser, prepared.parser))
        raw_stops = prepared.stop + request.stop
    is_followed = budget is not None or fields.reasoning_control or request.stop
    rules = reasoning_rules(fields, budget, prepared, model) if is_followed else None
    request = replace(request, stop=raw_stops, reasoning=rules)
    sections = sections_of(conversation, prompt.tokens, model.tokenizer.pieces)
    request = with_first_token(replace(request.with_prompt(prompt), sections=sections), model)
    return ChatJob(request, prepared, model.tokenizer, caller().account)


async def read_chat(
    read: Callable[[], Conversation], fields: ChatFields, model: LoadedModel, *, must_fit: bool = True
) -> Conversation:
    """Has `read` take a conversation from its dialect, and decodes its images if the model sees."""
    if model.images is None:
        return await off_loop(read)
    context_length = model.card.context_length if must_fit else None
    return await read_with_images(read, model.images, fields.empty_prompt().root, context_length)


async def prepare_chat(read: Callable[[], Conversation], fields: ChatFields, model: LoadedModel) -> ChatJob:
    """Makes the job on a thread, where `read` takes the conversation from its dialect."""
    model.check_room(caller().tenant)
    conversation = await read_chat(read, fields, model)
    compiles = bool(conversation.tools) or conversation.schema is not None or fields.compiles_grammar(model)
    return await in_worker(lambda: chat_job(conversation, fields, model), slow=compiles)


async def count_chat(read: Callable[[], Conversation], fields: ChatFields, model: LoadedModel) -> int:
    """Counts the tokens of a chat's whole prompt, even if they would not fit the context."""
    conversation = await read_chat(read, fields, model, must_fit=False)
    return await in_worker(lambda: len(encode_chat(render(conversation, fields, model), model, must_fit=False)))
