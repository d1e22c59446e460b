"""Reads the prompts of the completion routes, which may hold images in either of llama-server's two shapes."""

from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from llmsrv.engine.prompt import Prompt
from llmsrv.http.api.attachments import Attachment
from llmsrv.http.api.content import Part, image_source
from llmsrv.http.api.fields import SchedulingFields
from llmsrv.http.api.image_loading import ImageLoader
from llmsrv.http.api.image_prompts import encode_with_images, with_all_markers
from llmsrv.http.api.prompts import (
    GivenPrompt,
    GivenPrompts,
    PromptObject,
    each_prompt,
    encode,
    encode_each,
    is_text_part,
    kept,
    naming,
    tokenizing,
    without_media,
)
from llmsrv.http.caller import off_loop
from llmsrv.http.current_model import switches
from llmsrv.media.limits import MOST_IMAGES, check_total
from llmsrv.media.tile import Image
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import RequestError
from llmsrv.system.units import counted

_NO_SIGHT = "this model reads only text; leave it out, or start the server with the model's --mmproj"


class _WithImages(NamedTuple):
    texts: list[str]  # before, between and after them
    attachments: list[Attachment]


async def read_prompts(given: GivenPrompts, fields: SchedulingFields, model: LoadedModel) -> list[Prompt]:
    """Turns one prompt or many into ids and images, under no root yet."""
    if model.images is None:
        return await off_loop(lambda: encode_each(given, "prompt", model, _NO_SIGHT))
    marker = switches().media_marker
    prompts = await off_loop(lambda: _split_each(given, marker))
    attachments = [one for each in prompts if isinstance(each, _WithImages) for one in each.attachments]
    loader = ImageLoader(model.images, fields.empty_prompt().root)
    loaded = await loader.load(dict(enumerate(attachments)), {}, model.card.context_length, len(prompts))
    # A few bytes of an image can make thousands of tokens.
    return await off_loop(lambda: _encode_each(prompts, list(loaded.values()), model), slow=bool(loaded))


def _split_each(given: GivenPrompts, marker: str) -> list[GivenPrompt | _WithImages]:
    prompts = each_prompt(given, "prompt")
    return [
        _split(each, marker, f"prompt[{place}]" if isinstance(given, list) else "prompt")
        for place, each in enumerate(prompts)
    ]


def _split(prompt: GivenPrompt | PromptObject, marker: str, where: str) -> GivenPrompt | _WithImages:
    if not isinstance(prompt, PromptObject):
        return prompt
    if prompt.multimodal_data:
        return _split_at_markers(prompt.prompt_string or "", prompt.multimodal_data, marker, where)
    if prompt.prompt_string is None and isinstance(prompt.content, list):
        return _split_at_parts(prompt.content, where)
    return without_media(prompt, _NO_SIGHT)


def _split_at_markers(text: str, data: list[str], marker: str, where: str) -> _WithImages:
    check_total(len(data), MOST_IMAGES, "images")
    if (count := text.count(marker)) != len(data):
        raise RequestError(
            f"`{where}` has {counted(len(data), 'image')} in `multimodal_data` and {counted(count, 'marker')} in "
            f"`prompt_string`; write {marker} once for each"
        )
    attachments = [Attachment(f"{where}.multimodal_data[{place}]", "image", url) for place, url in enumerate(data)]
    return _WithImages(text.split(marker), attachments)


def _split_at_parts(parts: list[Part], where: str) -> _WithImages:
    runs: list[list[str]] = [[]]
    attachments = []
    for place, part in enumerate(parts):
        name = f"{where}.content[{place}]"
        if is_text_part(part):
            runs[-1].append(part["text"])
        elif part.get("type") == "image_url":
            attachments.append(Attachment(name, "image", *image_source(part)))
            check_total(len(attachments), MOST_IMAGES, "images")
            runs.append([])
        else:
            raise RequestError(f"`{name}` is neither `text` nor an `image_url`; leave it out")
    return _WithImages(["".join(run) for run in runs], attachments)


def _encode_each(prompts: list[GivenPrompt | _WithImages], images: list[Image], model: LoadedModel) -> list[Prompt]:
    encoded, unused = [], iter(images)
    for place, each in enumerate(prompts):
        with naming(f"prompt {place}") if len(prompts) > 1 else nullcontext():
            if not isinstance(each, _WithImages):
                encoded.append(Prompt(encode(each, model)))
                continue
            with tokenizing(each.texts, model):
                texts = [with_all_markers(text, model.tokenizer) for text in each.texts]
                prompt = encode_with_images(texts, [next(unused) for _ in each.attachments], model)
            encoded.append(replace(prompt, tokens=kept(prompt.tokens, model)))
    return encoded
