"""llama-server's own routes for text: completion, infill and the tokenizer."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta, Struct
from quart import Blueprint, Response

from llmsrv.engine.prompt import Prompt, check_token_ids
from llmsrv.engine.request import Finished, Progress, Request, Token, Update
from llmsrv.http.abilities import check_infills, check_writes
from llmsrv.http.api.fields import Alternatives, GenerationFields, for_each_choice, to_request
from llmsrv.http.api.logprobs import TextLogprobs, logprobs_json
from llmsrv.http.api.plain_prompts import read_prompts
from llmsrv.http.api.prompts import ExtraFile, GivenPrompt, GivenPrompts, check_each, encode, infill_prompt
from llmsrv.http.api.reports import Tally, own_settings_json, slot_json, timings_json
from llmsrv.http.body import takes
from llmsrv.http.caller import borrowing, caller, off_loop
from llmsrv.http.responses import Json, json_reply, large_reply, size_of, submit, text_reply
from llmsrv.http.streams import EventWriter, event, event_stream
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import RequestError

routes = Blueprint("native", __name__)

_MOST_TEXT_BYTES = 8 << 20


class _NativeFields(GenerationFields, kw_only=True):
    return_tokens: bool = False
    logprobs: Alternatives | bool = 0  # another name for n_probs
    response_fields: Annotated[list[str], Meta(max_length=128)] | None = None


class Completion(_NativeFields, kw_only=True):
    prompt: GivenPrompts


class Infill(_NativeFields, kw_only=True):
    input_prefix: GivenPrompt
    input_suffix: GivenPrompt
    input_extra: Annotated[list[ExtraFile], Meta(max_length=1024)] | None = None
    prompt: GivenPrompt = ""


class Tokenize(Struct):
    content: GivenPrompt | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Struct):
    tokens: list[int] | None = None


@routes.post("/completion")
@routes.post("/completions")
@takes(Completion, check_writes)
async def completion(fields: Completion, model: LoadedModel) -> Response:
    """Continue one prompt or several."""
    model.check_room(caller().tenant)
    return await _complete(await read_prompts(fields.prompt, fields, model), fields, model)


@routes.post("/infill")
@takes(Infill, check_infills)
async def infill(fields: Infill, model: LoadedModel) -> Response:
    """Write what belongs between a prefix and a suffix."""
    model.check_room(caller().tenant)
    before, files = [fields.input_prefix, fields.prompt], fields.input_extra or []
    prompt = await off_loop(lambda: infill_prompt(before, fields.input_suffix, files, model))
    return await _complete([Prompt(prompt)], fields, model)


async def _complete(prompts: list[Prompt], fields: _NativeFields, model: LoadedModel) -> Response:
    fields.n_probs = fields.n_probs or int(fields.logprobs)
    request = await off_loop(lambda: to_request(fields, model), slow=fields.compiles_grammar(model))
    if len(prompts) > 1:
        await off_loop(lambda: check_each(request, prompts, "prompt", model))
    jobs = for_each_choice(request, prompts, fields.choices)
    settings = await off_loop(lambda: own_settings_json(request))
    writer = _Writer(jobs, settings, fields, model)
    if len(prompts) == 1 and not prompts[0].tokens:
        return _nothing_to_continue(writer, stream=fields.stream)
    reply = submit(model, jobs)
    if fields.stream:
        return event_stream(reply, writer, fields.sse_ping_interval)
    finished = await reply.finished()
    results = (writer.result(index, each) for index, each in enumerate(finished))
    size = size_of(*finished) + len(jobs) * caller().body_bytes
    return await large_reply(lambda: results if len(jobs) > 1 else next(results), size)


def _nothing_to_continue(writer: "_Writer", *, stream: bool) -> Response:
    nothing = Finished("limit", "", "", [], [], -1, 0, 0, 0, 0, 0.0, 0.0)
    result = writer.result(0, nothing) | {"stop_type": "none"}
    return Response(event(result), content_type="text/event-stream") if stream else json_reply(result)


class _Writer(EventWriter):
    def __init__(self, jobs: list[Request], settings: Json, fields: _NativeFields, model: LoadedModel) -> None:
        self._jobs, self._settings, self._fields, self._model = jobs, settings, fields, model
        self._tallies = [Tally(job, fields) for job in jobs]
        self._logprobs = [TextLogprobs(job, model.tokenizer, caller().account) for job in jobs if job.logprobs]

    def encode(self, index: int, update: Update) -> bytes:
        if isinstance(update, Finished):
            return event(self.result(index, update))
        if isinstance(update, Progress):
            progress = self._tallies[index].progress(update)
            return event(self._chunk(index, "", []) | progress) if progress else b""
        extras = self._tallies[index].token() | self._probabilities(index, update)
        return event(self._chunk(index, update.text, [update.id]) | extras)

    def held_bytes(self, index: int) -> int:
        return self._logprobs[index].places.held_bytes if self._logprobs else 0

    def result(self, index: int, finished: Finished) -> Json:
        job, fields = self._jobs[index], self._fields
        result = {
            "index": index,
            "content": "" if job.stream else finished.text,
            "tokens": finished.tokens if fields.return_tokens and not job.stream else [],
            **slot_json(finished),
            "stop": True,
            "model": self._model.card.name,
            "prompt": self._model.tokenizer.decode(job.prompt.tokens),
            "generation_settings": self._settings,
            "tokens_predicted": len(finished.tokens),
            "tokens_evaluated": finished.prompt_tokens,
            "tokens_cached": finished.held_tokens,
            "tokens_dropped": finished.dropped_tokens,
            "has_new_line": "\n" in finished.text,
            "truncated": finished.reason == "context" or finished.dropped_tokens > 0,
            "stop_type": "limit" if finished.reason == "context" else finished.reason,
            "stopping_word": finished.stop_word,
            "timings": timings_json(finished),
            **self._probabilities(index, finished),
        }
        return _only(result, fields.response_fields) if fields.response_fields else result

    def _chunk(self, index: int, text: str, tokens: list[int]) -> Json:
        return {
            "index": index,
            "content": text,
            "tokens": tokens,
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": self._tallies[index].tokens,
            "tokens_evaluated": len(self._jobs[index].prompt),
        }

    def _probabilities(self, index: int, update: Token | Finished) -> Json:
        if not self._logprobs:
            return {}
        job, entries = self._jobs[index], self._logprobs[index].entries(update)
        if job.stream and not entries:
            return {}
        return {"completion_probabilities": logprobs_json(entries, job, self._model.tokenizer)}


def verbose_json(finished: Finished, job: Request, fields: GenerationFields, model: LoadedModel) -> Json:
    """Gives what `verbose` adds to a reply in OpenAI's dialect: its first choice as /completion would report it."""
    if not fields.verbose:
        return {}
    writer = _Writer([replace(job, logprobs=None)], own_settings_json(job), _NativeFields(), model)
    return {"__verbose": writer.result(0, finished)}


def _only(result: Json, paths: list[str]) -> Json:
    kept = {}
    for path in paths:
        value: object = result
        for key in path.split("/", 2):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            kept[path] = value
    return kept


@routes.post("/tokenize")
@takes(Tokenize)
async def tokenize(fields: Tokenize, model: LoadedModel) -> Response:
    """Turn text into token ids."""

    def piece(token: int) -> str | list[int]:
        try:
            return model.tokenizer.pieces[token].decode()
        except UnicodeDecodeError:
            return list(model.tokenizer.pieces[token])

    def work() -> list[int]:
        content = [] if fields.content is None else fields.content
        return encode(
            content, model, add_special=fields.add_special, parse_special=fields.parse_special, must_fit=False
        )

    tokens = await off_loop(work)
    if fields.with_pieces:
        pieces = ({"id": token, "piece": piece(token)} for token in tokens)
        return await large_reply(lambda: {"tokens": pieces}, 32 * len(tokens))
    return await large_reply(lambda: {"tokens": tokens}, len(tokens))


@routes.post("/detokenize")
@takes(Detokenize)
async def detokenize(fields: Detokenize, model: LoadedModel) -> Response:
    """Turn token ids into text."""

    def work() -> str:
        tokens, pieces = fields.tokens or [], model.tokenizer.pieces
        check_token_ids(tokens, len(pieces))
        size = sum(len(pieces[token]) for token in tokens)
        if size > _MOST_TEXT_BYTES:
            raise RequestError(f"these tokens spell over {_MOST_TEXT_BYTES >> 20} MiB of text; send them in parts")
        with borrowing(5 * size + 90 * len(tokens), "its reply", "send fewer tokens"):
            return model.tokenizer.decode(tokens)

    return await text_reply("content", await off_loop(work))
