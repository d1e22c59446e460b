"""Ollama's route for one prompt: in the chat template, raw, or with a suffix."""

import re
from dataclasses import replace
from typing import Annotated

from msgspec import Meta
from quart import Blueprint, Response

from llmsrv.chat.conversation import Conversation
from llmsrv.engine.prompt import Prompt, check_token_ids
from llmsrv.engine.request import Finished, Request
from llmsrv.http.abilities import check_writes
from llmsrv.http.api.chats import ChatFields
from llmsrv.http.api.content import Part
from llmsrv.http.api.fields import to_request
from llmsrv.http.api.ollama.bodies import Images, WritingFields, own_fields
from llmsrv.http.api.ollama.holding import held_model, load_or_unload, reads
from llmsrv.http.api.ollama.messages import with_images
from llmsrv.http.api.ollama.output import ChatOutput, Output, TextOutput
from llmsrv.http.api.ollama.replies import Writing, answer, as_asked
from llmsrv.http.api.ollama.truncation import check_fits, fitted_chat, most_prompt_tokens
from llmsrv.http.api.plain_prompts import read_prompts
from llmsrv.http.api.prompts import MOST_TOKENS, PromptObject, infill_prompt, kept, naming
from llmsrv.http.caller import caller, off_loop
from llmsrv.http.responses import Json
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import RequestError

routes = Blueprint("ollama_generate", __name__)

_ONLY_THE_PROMPT = re.compile(r"\{\{-? *\.Prompt *-?\}\}")  # the template with which apps ask for none
_IMAGE_PLACE = re.compile(r"\[img-([0-9]{1,4})\]")


class OllamaGenerate(WritingFields, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: Images | None = None
    context: Annotated[list[int], Meta(max_length=MOST_TOKENS)] | None = None


def _layout(output: Output) -> Json:
    return {"response": output.content} | ({"thinking": output.thinking} if output.thinking else {})


@routes.post("/api/generate")
@reads(OllamaGenerate)
async def generate(body: OllamaGenerate) -> Response:
    """Answer one prompt, in Ollama's dialect. With no prompt, load or unload the model."""
    if not (body.prompt or body.suffix or body.images):
        return await load_or_unload(body, _layout)
    _check(body)
    fields = await off_loop(lambda: own_fields(body))
    model = await held_model(body, check_writes)
    is_plain = body.raw or body.template or body.suffix
    writing = await (_plain(body, fields, model) if is_plain else _templated(body, fields, model))
    check_fits(len(writing.request.prompt), body, model)
    return await answer(writing, body, model)


def _check(body: OllamaGenerate) -> None:
    if body.template and not _ONLY_THE_PROMPT.fullmatch(body.template):
        raise RequestError(
            "`template` is in Go's language, which llmsrv does not run; send the whole prompt, with `raw`"
        )
    if body.suffix and (body.raw or body.template or body.images):
        raise RequestError("`suffix` cannot go with `raw`, `template` or `images`; leave one out")
    for name, given in (("raw", body.raw), ("template", body.template), ("suffix", body.suffix)):
        if given and (body.system or body.context):
            raise RequestError(f"`{name}` leaves no place for `system` or `context`; put their text in `prompt`")


async def _plain(body: OllamaGenerate, fields: ChatFields, model: LoadedModel) -> Writing:
    model.check_room(caller().tenant)
    if body.suffix:
        prompt = Prompt(await off_loop(lambda: infill_prompt([body.prompt], body.suffix, [], model)))
    else:
        given = PromptObject(content=await off_loop(lambda: _parts(body))) if body.images else body.prompt
        (prompt,) = await read_prompts(given, fields, model)
    request = await off_loop(lambda: to_request(fields, model), slow=fields.compiles_grammar(model))
    request = as_asked(request.with_prompt(prompt), body, model)
    return Writing(request, TextOutput(request, model.tokenizer), _layout)


def _parts(body: OllamaGenerate) -> list[Part]:
    """Puts each image where the prompt has [img-N], and those that it does not name before it."""
    images: list[Part] = [{"type": "image_url", "image_url": {"url": image}} for image in body.images or ()]
    pieces = _IMAGE_PLACE.split(body.prompt, maxsplit=len(images))
    numbers = list(map(int, pieces[1::2]))
    if len(set(numbers)) < len(numbers) or any(number >= len(images) for number in numbers):
        raise RequestError("`prompt` names an image twice, or one that `images` lacks; count them from [img-0]")
    parts = [image for number, image in enumerate(images) if number not in numbers]
    for text, number in zip(pieces[::2], numbers, strict=False):
        parts += [{"type": "text", "text": text}, images[number]]
    return [*parts, {"type": "text", "text": pieces[-1]}]


async def _templated(body: OllamaGenerate, fields: ChatFields, model: LoadedModel) -> Writing:
    def read() -> Conversation:
        system = [{"role": "system", "content": body.system}] if body.system else []
        said = {"role": "user", "content": with_images(body.prompt, body.images, "images")}
        return Conversation([*system, said], variables=body.variables)

    def context_after(finished: Finished) -> Json:
        return {"context": _text_tokens(request.prompt) + finished.tokens}

    job, _ = await fitted_chat(read, body, fields, model)
    request = await off_loop(lambda: _after_context(job.request, body, model)) if body.context else job.request
    request = as_asked(request, body, model)
    return Writing(request, ChatOutput(job._replace(request=request)), _layout, context_after)


def _after_context(request: Request, body: OllamaGenerate, model: LoadedModel) -> Request:
    """Puts the tokens of earlier turns between the prompt's BOS and its rest, or as many of the latest as fit."""
    prompt, context, bos = request.prompt, body.context or [], [model.tokenizer.bos_id]
    with naming("`context`"):
        check_token_ids(context, len(model.tokenizer.pieces))
    start = 1 if prompt.tokens[:1] == bos else 0
    if start and context[:1] == bos:
        context = context[1:]
    if (most := most_prompt_tokens(body, model)) is not None:
        context = context[max(len(context) + len(prompt) - most, 0) :]
    tokens = prompt.tokens[:start] + kept(context, model) + prompt.tokens[start:]
    media = tuple(replace(each, start=each.start + len(context)) for each in prompt.media)
    return replace(request, prompt=replace(prompt, tokens=tokens, media=media), sections=())


def _text_tokens(prompt: Prompt) -> list[int]:
    """Leaves out the rows of images, which mean nothing without them."""
    tokens, start = [], 0
    for each in prompt.media:
        tokens += prompt.tokens[start : each.start]
        start = each.stop
    return tokens + prompt.tokens[start:]
