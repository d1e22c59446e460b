"""Text completions."""

from dataclasses import replace
from itertools import chain

from quart import Blueprint, Response

from llmsrv.engine.request import Finished, Logprobs, Progress, Request, Update
from llmsrv.formats.tokenizer.tokenizer import Tokenizer
from llmsrv.http.api.fields import Alternatives, GenerationFields, Integer, first_given, for_each_choice, to_request
from llmsrv.http.api.native import verbose_json
from llmsrv.http.api.openai.shared import StreamOptions, envelope, extras, finish_reason, last_events, usage
from llmsrv.http.api.prompts import GivenPrompts, can_infill, check_each, encode_each, infill_prompt
from llmsrv.http.api.reports import Tally
from llmsrv.http.body import takes
from llmsrv.http.caller import caller, off_loop
from llmsrv.http.responses import Json, event, event_stream, large_reply, size_of, submit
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


def _jobs(fields: TextCompletion, model: LoadedModel) -> list[Request]:
    if fields.best_of > fields.choices:
        raise RequestError("`best_of` above `n` is not supported; raise `n` and choose by `logprobs`")
    if not fields.suffix:
        prompts = encode_each(fields.prompt, "prompt", model)
    elif can_infill(model) and isinstance(fields.prompt, str) and not fields.echo:
        prompts = [infill_prompt([fields.prompt], fields.suffix, [], model)]
    else:
        raise RequestError(
            "`suffix` needs a model with fill-in-the-middle tokens, one string as `prompt`, and no `echo`"
        )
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

    def part(self, text: str, steps: list[Logprobs], reason: str | None = None, *, echo: bool = False) -> Json:
        """Writes one part of a choice.

        With `echo`, the text follows the prompt, and the steps start at the prompt's second token.
        """
        first = self._job.prompt.tokens[:1] if echo else []
        return {
            "index": self._index,
            "text": self._tokenizer.decode(self._job.prompt.tokens) + text if echo else text,
            "logprobs": None if self._job.logprobs is None else self._logprobs(first, steps),
            "finish_reason": reason,
        }

    def _logprobs(self, unscored: list[int], steps: list[Logprobs]) -> Json:
        tokens = unscored + [step.token for step in steps]
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += sum(1 for byte in self._tokenizer.pieces[token] if byte & 0xC0 != 0x80)  # first bytes
        nothing = [None] * len(unscored)
        tops = ({self._name(t): value for t, value in [*step.alternatives, step[:2]]} for step in steps)
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [*nothing, *(step.logprob for step in steps)],
            "top_logprobs": chain(nothing, tops),
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        piece = self._tokenizer.pieces[token]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


@routes.post("/v1/completions")
@takes(TextCompletion)
async def completions(fields: TextCompletion, model: LoadedModel) -> Response:
    """Continue one prompt or several, in OpenAI's dialect."""
    model.check_room(caller().tenant)
    jobs = await off_loop(lambda: _jobs(fields, model), slow=fields.compiles_grammar(model))
    reply, wrapper = submit(model, jobs), envelope("cmpl", "text_completion", model)
    choices = [_Choice(index, job, model.tokenizer) for index, job in enumerate(jobs)]
    if not fields.stream:
        results = await reply.finished()
        parts = (
            choice.part(each.text, each.prompt_logprobs + each.logprobs, finish_reason(each), echo=fields.echo)
            for choice, each in zip(choices, results, strict=True)
        )
        body = wrapper | {"choices": parts, "usage": usage(results, fields.choices)} | extras(results)
        return await large_reply(lambda: body | verbose_json(results[0], jobs[0], fields, model), size_of(*results))
    tallies = [Tally(job, fields) for job in jobs]
    unechoed = set(range(len(jobs)) if fields.echo else ())

    def encode(index: int, update: Update) -> bytes:
        choice, tally = choices[index], tallies[index]
        if index in unechoed and isinstance(update, Progress | Finished) and update.prompt_logprobs is not None:
            unechoed.remove(index)
            return event(wrapper | {"choices": [choice.part("", update.prompt_logprobs, echo=True)]}) + encode(
                index, update
            )
        if isinstance(update, Progress):
            progress = tally.progress(update)
            return event(wrapper | {"choices": [choice.part("", [])]} | progress) if progress else b""
        if not isinstance(update, Finished):
            part = choice.part(update.text, [update.logprobs] if update.logprobs else [])
            return event(wrapper | {"choices": [part]} | tally.token())
        chunk = wrapper | {"choices": [choice.part("", [], finish_reason(update))]}
        if not reply.done:
            return event(chunk)
        if not (fields.stream_options and fields.stream_options.include_usage):  # llama-server always sends it
            chunk["usage"] = usage(reply.results, fields.choices)
        chunk |= verbose_json(reply.results[0], jobs[0], fields, model)
        return last_events(chunk, reply.results, fields.choices, fields.stream_options)

    return await event_stream(reply, encode)
