"""Tokenizes texts with images between them, into a prompt that has rows for each tile."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llmsrv.chat.image_marks import ChatImages
from llmsrv.engine.prompt import Prompt
from llmsrv.formats.tokenizer.tokenizer import Tokenizer
from llmsrv.kv.media import Media
from llmsrv.media.tile import Image
from llmsrv.runtime.loaded_model import LoadedModel


class Text(NamedTuple):
    text: str
    markers: Mapping[int, int]  # the start and the end of those that become tokens


def with_all_markers(text: str, tokenizer: Tokenizer) -> Text:
    return Text(text, dict(tokenizer.markers.find(text)))


def encode_marked(prompt: str, markers: Mapping[int, int], images: ChatImages, model: LoadedModel) -> Prompt:
    """Encodes a chat's prompt, which has a mark for each image."""
    pieces, numbers = images.marks.split(prompt)
    texts, start = [], 0
    spans = sorted(markers.items(), reverse=True)
    for place, piece in enumerate(pieces):
        within = {}
        while spans and spans[-1][0] < start + len(piece):
            first, end = spans.pop()
            within[first - start] = end - start
        texts.append(Text(piece, within))
        if place < len(numbers):
            start += len(piece) + len(images.marks.mark(numbers[place]))
    return encode_with_images(texts, [images.by_number[number] for number in numbers], model)


def encode_with_images(texts: Sequence[Text], images: Sequence[Image], model: LoadedModel) -> Prompt:
    """Encodes the texts before, between and after the images. Each is tokenized with the frames that it touches."""
    assert model.images
    tokenizer = model.tokenizer
    spelled = tokenizer.encode(model.images.image_token, add_special=False, parse_special=True)
    placeholder = spelled[0] if len(spelled) == 1 else 0  # the model never reads it
    runs = [[texts[0]]]
    for image, after in zip(images, texts[1:], strict=True):
        first, *rest = (with_all_markers(text, tokenizer) for text in image.frame)
        runs[-1].append(first)
        runs += [[text] for text in rest]
        runs[-1].append(after)
    tokens = _encode(runs[0], tokenizer, add_special=True)
    closing = [] if tokenizer.closing_id is None else [tokens.pop()]
    media = []
    for (place, tile), run in zip((each for image in images for each in enumerate(image.tiles)), runs[1:], strict=True):
        media.append(Media(len(tokens), tile, continues_image=place > 0))
        tokens += [placeholder] * tile.tokens + _encode(run, tokenizer, add_special=False)
    return Prompt(tokens + closing, media=tuple(media))


def _encode(run: list[Text], tokenizer: Tokenizer, *, add_special: bool) -> list[int]:
    markers: dict[int, int] = {}
    offset = 0
    for text, own in run:
        markers |= {start + offset: end + offset for start, end in own.items()}
        offset += len(text)
    whole = "".join(each.text for each in run)
    return tokenizer.encode(whole, add_special=add_special, parse_special=False, markers=markers)
