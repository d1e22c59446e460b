"""llama-server's own routes: /completion, /tokenize and /detokenize."""

from msgspec import Struct
from quart import Blueprint, Response

from llmsrv.engine.core import check_token_ids
from llmsrv.engine.request import Finished, Request, Token
from llmsrv.errors import NotEnabledError, RequestError
from llmsrv.http.generation import (
    GenerationFields,
    logprobs_json,
    refuse_unsupported,
    settings_json,
    timings_json,
    to_request,
)
from llmsrv.http.state import Served, Tokenizer, served
from llmsrv.http.wire import Json, checked, event, event_stream, json_reply, off_loop, read_object, submit

routes = Blueprint("native", __name__)

Prompt = str | list[int | str]


class _Completion(GenerationFields, kw_only=True):
    prompt: Prompt
    return_tokens: bool | None = None


class _Tokenize(Struct):
    content: Prompt | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None


class _Detokenize(Struct):
    tokens: list[int] | None = None


def _encode(prompt: Prompt, tokenizer: Tokenizer, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
    """BOS is added only to a prompt that starts with text."""
    tokens: list[int] = []
    for place, part in enumerate([prompt] if isinstance(prompt, str) else prompt):
        if isinstance(part, int):
            tokens.append(part)
        else:
            tokens += tokenizer.encode(part, add_special=add_special and place == 0, parse_special=parse_special)
    check_token_ids(tokens, len(tokenizer.pieces))
    return tokens


@routes.post("/completion")
@routes.post("/completions")
async def completion() -> Response:
    state, body = served(), await read_object()
    state.service.check_room()
    fields = checked(body, _Completion)
    refuse_unsupported(body)
    if fields.prompt == []:
        raise RequestError("`prompt` is an empty list; send text or token ids")
    if isinstance(fields.prompt, list) and len(fields.prompt) > 1 and all(isinstance(p, str) for p in fields.prompt):
        raise NotEnabledError("this version of llmsrv takes one prompt a request; send each in a request of its own")
    job = to_request(fields, await off_loop(lambda: _encode(fields.prompt, state.tokenizer)), state)
    if not job.prompt:
        return _nothing_to_continue(job, state)
    reply = submit(state, job)
    if not job.stream:
        finished = await reply.finished()
        return json_reply(_result(finished, job, state, with_tokens=bool(fields.return_tokens)))

    predicted = 0

    def encode(current: Token | Finished) -> bytes:
        nonlocal predicted
        if isinstance(current, Finished):
            return event(_result(current, job, state, with_tokens=False))
        predicted += 1
        chunk: Json = {
            "index": 0,
            "content": current.text,
            "tokens": [current.id],
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": predicted,
            "tokens_evaluated": len(job.prompt),
        }
        if current.logprobs:
            chunk["completion_probabilities"] = logprobs_json([current.logprobs], state.tokenizer)
        return event(chunk)

    return await event_stream(reply, encode)


def _nothing_to_continue(job: Request, state: Served) -> Response:
    nothing = Finished("limit", "", "", [], [], -1, 0, 0, 0, 0, 0.0, 0.0)
    result = _result(nothing, job, state, with_tokens=False) | {"stop_type": "none"}
    return Response(event(result), content_type="text/event-stream") if job.stream else json_reply(result)


def _result(finished: Finished, job: Request, state: Served, *, with_tokens: bool) -> Json:
    result = {
        "index": 0,
        "content": "" if job.stream else finished.text,
        "tokens": finished.tokens if with_tokens else [],
        "id_slot": finished.slot,
        "stop": True,
        "model": state.card.name,
        "prompt": state.tokenizer.decode(job.prompt),
        "generation_settings": settings_json(job) | {"stop": job.stop},
        "tokens_predicted": len(finished.tokens),
        "tokens_evaluated": finished.prompt_tokens,
        "tokens_cached": finished.held_tokens,
        "tokens_dropped": finished.dropped_tokens,
        "has_new_line": "\n" in finished.text,
        "truncated": finished.reason == "window" or finished.dropped_tokens > 0,
        "stop_type": "limit" if finished.reason == "window" else finished.reason,
        "stopping_word": finished.stop_word,
        "timings": timings_json(finished),
    }
    if job.logprobs and not job.stream:
        result["completion_probabilities"] = logprobs_json(finished.logprobs, state.tokenizer)
    return result


@routes.post("/tokenize")
async def tokenize() -> Response:
    tokenizer, fields = served().tokenizer, checked(await read_object(), _Tokenize)

    def piece(token: int) -> str | list[int]:
        try:
            return tokenizer.pieces[token].decode()
        except UnicodeDecodeError:
            return list(tokenizer.pieces[token])

    def work() -> list[int] | list[Json]:
        content = [] if fields.content is None else fields.content
        parse_special = fields.parse_special is not False
        tokens = _encode(content, tokenizer, add_special=bool(fields.add_special), parse_special=parse_special)
        return [{"id": token, "piece": piece(token)} for token in tokens] if fields.with_pieces else tokens

    return json_reply({"tokens": await off_loop(work)})


@routes.post("/detokenize")
async def detokenize() -> Response:
    tokenizer, tokens = served().tokenizer, checked(await read_object(), _Detokenize).tokens or []
    check_token_ids(tokens, len(tokenizer.pieces))
    return json_reply({"content": await off_loop(lambda: tokenizer.decode(tokens))})
