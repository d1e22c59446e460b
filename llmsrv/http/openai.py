"""OpenAI's dialect: chat completions and the model list."""

import secrets
import time
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from quart import Blueprint, Response

from llmsrv import __version__
from llmsrv.engine.request import Finished, Logprobs, Token
from llmsrv.errors import RequestError
from llmsrv.http.generation import (
    Alternatives,
    GenerationFields,
    first_given,
    logprobs_json,
    refuse_unsupported,
    timings_json,
    to_request,
)
from llmsrv.http.state import Served, served
from llmsrv.http.wire import Json, checked, event, event_stream, json_reply, off_loop, read_object, submit

routes = Blueprint("openai", __name__)

_USUAL_ALTERNATIVES = 20
_VOCABULARY_TYPES = {"spm": 1, "bpe": 2}


class _Part(Struct):
    type: str
    text: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Chat(GenerationFields, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    stream_options: _StreamOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def _text_of(message: _Message, place: int) -> str:
    if message.content is None and message.role != "assistant":
        raise RequestError(f"`messages[{place}]` has no `content`; only an assistant's message may lack it")
    if not isinstance(message.content, list):
        return message.content or ""
    if any(part.type != "text" or part.text is None for part in message.content):
        raise RequestError(f"`messages[{place}].content` has a part that is not text, and this model reads only text")
    return "\n".join(part.text or "" for part in message.content)


def _render(fields: _Chat, raw_messages: list[Json], state: Served) -> tuple[list[int], str]:
    """The prompt, and the text of a final assistant message, which the reply continues and repeats."""
    messages = [
        raw | {"role": "system" if message.role == "developer" else message.role, "content": _text_of(message, place)}
        for place, (message, raw) in enumerate(zip(fields.messages, raw_messages, strict=True))
    ]
    roles = [message["role"] for message in messages[-2:]]
    if roles == ["assistant", "assistant"]:
        raise RequestError("`messages` ends with two assistant messages; only one can be continued")
    continued = roles[-1] == "assistant"
    variables = dict(fields.chat_template_kwargs or {})
    if reserved := variables.keys() & {"messages", "add_generation_prompt", "continue_final_message"}:
        raise RequestError(f"`chat_template_kwargs` cannot set {', '.join(sorted(reserved))}; leave it out")
    text = state.template.render(messages, continue_final_message=continued, **variables)
    prompt = state.tokenizer.encode(text, add_special=True, parse_special=True)
    return prompt, messages[-1]["content"] if continued else ""


def _usage(finished: Finished) -> Json:
    return {
        "prompt_tokens": finished.prompt_tokens,
        "completion_tokens": len(finished.tokens),
        "total_tokens": finished.prompt_tokens + len(finished.tokens),
        "prompt_tokens_details": {"cached_tokens": finished.cached_tokens},
    }


def _finish_reason(finished: Finished) -> str:
    return "stop" if finished.reason in ("eos", "word") else "length"


def _extras(finished: Finished) -> Json:
    return {"timings": timings_json(finished), "tokens_dropped": finished.dropped_tokens}


@routes.post("/v1/chat/completions")
@routes.post("/chat/completions")
async def chat_completions() -> Response:
    state, body = served(), await read_object()
    state.service.check_room()
    fields = checked(body, _Chat)
    refuse_unsupported(body)
    if fields.top_logprobs and not fields.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true")
    prompt, repeated = await off_loop(lambda: _render(fields, body["messages"], state))
    job = to_request(fields, prompt, state)
    if fields.logprobs:
        job = replace(job, logprobs=first_given(fields.top_logprobs, job.logprobs, otherwise=_USUAL_ALTERNATIVES))
    reply = submit(state, job)
    envelope = {
        "id": f"chatcmpl-{secrets.token_hex(16)}",
        "object": "chat.completion.chunk" if job.stream else "chat.completion",
        "created": int(time.time()),
        "model": state.card.name,
        "system_fingerprint": f"llmsrv-{__version__}",
    }

    def choice(finish_reason: str | None, steps: list[Logprobs], **content: Json) -> Json:
        logprobs = {"content": logprobs_json(steps, state.tokenizer)} if steps else None
        return envelope | {"choices": [{"index": 0, "finish_reason": finish_reason, "logprobs": logprobs, **content}]}

    if not job.stream:
        finished = await reply.finished()
        message = {"role": "assistant", "content": repeated + finished.text}
        whole = choice(_finish_reason(finished), finished.logprobs, message=message)
        return json_reply(whole | {"usage": _usage(finished)} | _extras(finished))

    def encode(current: Token | Finished) -> bytes:
        if isinstance(current, Token):
            steps = [current.logprobs] if current.logprobs else []
            return event(choice(None, steps, delta={"content": current.text})) if current.text or steps else b""
        chunks = [choice(_finish_reason(current), [], delta={})]
        if fields.stream_options and fields.stream_options.include_usage:
            chunks.append(envelope | {"choices": [], "usage": _usage(current)})
        chunks[-1] |= _extras(current)
        return b"".join(map(event, chunks)) + b"data: [DONE]\n\n"

    opening = event(choice(None, [], delta={"role": "assistant", "content": repeated or None}))
    return await event_stream(reply, encode, opening)


@routes.get("/v1/models")
@routes.get("/models")
async def models() -> Response:
    state = served()
    card = state.card
    meta = {
        "vocab_type": _VOCABULARY_TYPES[state.tokenizer.kind],
        "n_vocab": len(state.tokenizer.pieces),
        "n_ctx": state.service.engine.settings.window,
        "n_ctx_train": card.trained_context,
        "n_embd": card.width,
        "n_params": card.parameters,
        "size": card.file_bytes,
    }
    # "llamacpp" as in llama-server, so that a client which looks for it treats the two alike.
    entry = {"id": card.name, "object": "model", "created": card.loaded_at, "owned_by": "llamacpp"}
    return json_reply(
        {
            "object": "list",
            "data": [entry | {"aliases": card.aliases, "tags": [], "meta": meta}],
            "models": [{"name": card.name, "model": card.name, "type": "model", "capabilities": ["completion"]}],
        }
    )
