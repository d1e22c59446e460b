"""Text completions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from quart import Blueprint, Response

from llmsrv.engine.prompt import Prompt
from llmsrv.engine.request import Finished, Logprobs, Progress, Request, Token, Update
from llmsrv.engine.service.reply import Reply
from llmsrv.formats.tokenizer.tokenizer import Tokenizer
from llmsrv.http.abilities import check_writes
from llmsrv.http.api.fields import Alternatives, GenerationFields, Integer, first_given, for_each_choice, to_request
from llmsrv.http.api.logprobs import Entry, TextLogprobs
from llmsrv.http.api.native import verbose_json
from llmsrv.http.api.openai.shared import StreamOptions, envelope, extras, finish_reason, last_events, usage
from llmsrv.http.api.plain_prompts import read_prompts
from llmsrv.http.api.prompts import GivenPrompts, check_each, infill_prompt
from llmsrv.http.api.reports import Tally
from llmsrv.http.body import takes
from llmsrv.http.caller import caller, off_loop
from llmsrv.http.responses import Json, large_reply, size_of, submit
from llmsrv.http.streams import EventWriter, event, event_stream
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import RequestError

routes = Blueprint("completions", __name__)


class TextCompletion(GenerationFields, kw_only=True):
    prompt: GivenPrompts
    suffix: str = ""
    echo: bool = False
    logprobs: Alternatives | bool | None = None
    best_of: Integer = 1
    stream_options: StreamOptions | None = None


async def _prompts(fields: TextCompletion, model: LoadedModel) -> list[Prompt]:
    given = fields.prompt
    if not fields.suffix:
        return await read_prompts(given, fields, model)
    if model.card.infills and isinstance(given, str) and not fields.echo:
        return [Prompt(await off_loop(lambda: infill_prompt([given], fields.suffix, [], model)))]
    raise RequestError("`suffix` needs a model with fill-in-the-middle tokens, one string as `prompt`, and no `echo`")


def _jobs(prompts: list[Prompt], fields: TextCompletion, model: LoadedModel) -> list[Request]:
    request = to_request(fields, model)
    if len(prompts) > 1:
        check_each(request, prompts, "prompt", model)
    asked = None if fields.logprobs is False else fields.logprobs
    if (count := first_given(asked, otherwise=request.logprobs)) is not None:
        request = replace(request, logprobs=int(count), post_sampling_probs=False, prompt_logprobs=fields.echo)
    # A stream's echo is sent when its prompt is done.
    request = replace(request, report_progress=request.report_progress or (fields.echo and fields.stream))
    return for_each_choice(request, prompts, fields.choices)


class _Choice:
    def __init__(self, index: int, job: Request, tokenizer: Tokenizer) -> None:
        self._index, self._job, self._tokenizer = index, job, tokenizer
        self._offset = 0
        self.logprobs = TextLogprobs(job, tokenizer, caller().account)

    def part(self, text: str, entries: list[Entry], reason: str | None = None) -> Json:
        return self._part(text, [], entries, reason)

    def echoed(
        self, steps: list[Logprobs], text: str = "", entries: Sequence[Entry] = (), reason: str | None = None
    ) -> Json:
        """Writes a part that begins with the prompt. `steps` start at the prompt's second token."""
        prompt, pieces = self._job.prompt.tokens, self._tokenizer.pieces
        scored = [*(Entry(step, pieces[step.token]) for step in steps), *entries]
        return self._part(self._tokenizer.decode(prompt) + text, [pieces[prompt[0]]], scored, reason)

    def whole(self, finished: Finished, *, echo: bool) -> Json:
        ending = finished.text, self.logprobs.entries(finished), finish_reason(finished)
        return self.echoed(finished.prompt_logprobs, *ending) if echo else self.part(*ending)

    def _part(self, text: str, unscored: list[bytes], entries: list[Entry], reason: str | None) -> Json:
        logprobs = None if self._job.logprobs is None else self._logprobs(unscored, entries)
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, unscored: list[bytes], entries: list[Entry]) -> Json:
        shown, pieces = unscored + [entry.piece for entry in entries], self._tokenizer.pieces
        offsets = []
        for piece in shown:
            offsets.append(self._offset)
            self._offset += sum(1 for byte in piece if byte & 0xC0 != 0x80)  # first bytes
        nothing = [None] * len(unscored)
        tops = ({_name(pieces[t]): value for t, value in [*step.alternatives, step[:2]]} for step, _ in entries)
        return {
            "tokens": [_name(piece) for piece in shown],
            "token_logprobs": [*nothing, *(entry.step.logprob for entry in entries)],
            "top_logprobs": chain(nothing, tops),
            "text_offset": offsets,
        }


def _name(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


@routes.post("/v1/completions")
@takes(TextCompletion, check_writes)
async def completions(fields: TextCompletion, model: LoadedModel) -> Response:
    """Continue one prompt or several, in OpenAI's dialect."""
    model.check_room(caller().tenant)
    if fields.best_of > fields.choices:
        raise RequestError("`best_of` above `n` is not supported; raise `n` and choose by `logprobs`")
    prompts = await _prompts(fields, model)
    jobs = await off_loop(lambda: _jobs(prompts, fields, model), slow=fields.compiles_grammar(model))
    reply, wrapper = submit(model, jobs), envelope("cmpl", "text_completion", model)
    choices = [_Choice(index, job, model.tokenizer) for index, job in enumerate(jobs)]
    if fields.stream:
        return event_stream(reply, _Chunks(jobs, choices, reply, wrapper, fields, model), fields.sse_ping_interval)
    results = await reply.finished()
    parts = (choice.whole(each, echo=fields.echo) for choice, each in zip(choices, results, strict=True))
    body = wrapper | {"choices": parts, "usage": usage(results, fields.choices)} | extras(results)
    return await large_reply(lambda: body | verbose_json(results[0], jobs[0], fields, model), size_of(*results))


class _Chunks(EventWriter):
    def __init__(
        self,
        jobs: list[Request],
        choices: list[_Choice],
        reply: Reply,
        wrapper: Json,
        fields: TextCompletion,
        model: LoadedModel,
    ) -> None:
        self._choices, self._reply, self._wrapper, self._fields = choices, reply, wrapper, fields
        self._first_job, self._model = jobs[0], model
        self._tallies = [Tally(job, fields) for job in jobs]
        self._unechoed = set(range(len(jobs)) if fields.echo else ())

    def encode(self, index: int, update: Update) -> bytes:
        choice, tally = self._choices[index], self._tallies[index]
        if index in self._unechoed and not isinstance(update, Token) and update.prompt_logprobs is not None:
            self._unechoed.remove(index)
            return event(self._chunk(choice.echoed(update.prompt_logprobs))) + self.encode(index, update)
        if isinstance(update, Progress):
            progress = tally.progress(update)
            return event(self._chunk(choice.part("", [])) | progress) if progress else b""
        entries = choice.logprobs.entries(update)
        if isinstance(update, Token):
            return event(self._chunk(choice.part(update.text, entries)) | tally.token())
        chunk, fields = self._chunk(choice.part("", entries, finish_reason(update))), self._fields
        if not self._reply.done:
            return event(chunk)
        if not (fields.stream_options and fields.stream_options.include_usage):  # llama-server always sends it
            chunk["usage"] = usage(self._reply.results, fields.choices)
        chunk |= verbose_json(self._reply.results[0], self._first_job, fields, self._model)
        return last_events(chunk, self._reply.results, fields.choices, fields.stream_options)

    def held_bytes(self, index: int) -> int:
        return self._choices[index].logprobs.places.held_bytes

    def _chunk(self, part: Json) -> Json:
        return self._wrapper | {"choices": [part]}
