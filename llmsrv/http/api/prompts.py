"""Every shape of prompt, to token ids."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from msgspec import Struct

from llmsrv.engine.prompt import Prompt, check_token_ids
from llmsrv.engine.request import Request
from llmsrv.http.abilities import check_infills
from llmsrv.http.api.fields import check_batch
from llmsrv.http.caller import borrowing, caller
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import PromptTooLongError, RequestError

MOST_TOKENS = 1 << 20  # in all of a request's prompts, unless the context is longer

_LONG_TEXT_BYTES = 1 << 20
_PIECE_CHARACTERS = 1 << 17
_CUT_TOKENS = 64  # that cutting a text in two may add, with room to spare
_TOKENIZER_BYTES = 32  # that the tokenizer may need for each byte of a text
_TOKEN_BYTES = 8
_SNIPPET_MARK = "\n\n--- snippet ---\n\n"


class PromptObject(Struct):
    """A prompt in one of the two shapes that can hold media."""

    prompt_string: str | None = None
    multimodal_data: list[str] | None = None
    content: str | list[dict[str, Any]] | None = None


GivenPrompt = str | list[int | str]
GivenPrompts = str | PromptObject | list[int | str | PromptObject | list[int | str]]


class ExtraFile(Struct):
    text: str
    filename: str | None = None


def encode(
    prompt: GivenPrompt,
    model: LoadedModel,
    *,
    add_special: bool = True,
    parse_special: bool = True,
    must_fit: bool = True,
) -> list[int]:
    """Turns a prompt into ids. BOS is added only to one that starts with text."""
    tokens: list[int] = []
    parts: Sequence[int | str] = [prompt] if isinstance(prompt, str) else prompt
    with tokenizing([part for part in parts if isinstance(part, str)], model, must_fit=must_fit):
        for place, part in enumerate(parts):
            if isinstance(part, int):
                tokens.append(part)
            else:
                first = add_special and place == 0
                tokens += model.tokenizer.encode(part, add_special=first, parse_special=parse_special)
    check_token_ids(tokens, len(model.tokenizer.pieces))
    return kept(tokens, model, must_fit=must_fit)


@contextmanager
def tokenizing(texts: Sequence[str], model: LoadedModel, *, must_fit: bool = True) -> Iterator[None]:
    """Checks texts, and charges for what the tokenizer needs while it reads them."""
    size = check_length(texts, model, must_fit=must_fit)
    with borrowing(size * _TOKENIZER_BYTES, "the tokenizing of its text", "send less"):
        yield


def check_length(texts: Sequence[str], model: LoadedModel, *, must_fit: bool = True) -> int:
    """Refuses texts with far too many tokens, without the cost of making them all. Returns their size in bytes."""
    size = sum(len(text) if text.isascii() else len(text.encode(errors="replace")) for text in texts)
    if size > _LONG_TEXT_BYTES:
        most = model.card.context_length - 1 if must_fit else _most_tokens(model)
        least = sum(map(len, texts)) // model.longest_piece
        if (least := least if least > most else _least_tokens(texts, most, model)) > most:
            raise PromptTooLongError(least, model.card.context_length, at_least=True) if must_fit else _too_many(model)
    return size


def kept(tokens: list[int], model: LoadedModel, *, must_fit: bool = True) -> list[int]:
    """Counts a prompt toward its request's total, and charges for it."""
    caller().prompt_tokens += len(tokens)
    if caller().prompt_tokens > _most_tokens(model):
        too_long = must_fit and len(tokens) >= model.card.context_length
        raise PromptTooLongError(len(tokens), model.card.context_length) if too_long else _too_many(model)
    caller().account.charge(len(tokens) * _TOKEN_BYTES, "its prompts", "send fewer at once")
    shared = model.token_ids
    return [shared[token] for token in tokens]  # `map` would hold the GIL throughout


def _least_tokens(texts: Sequence[str], enough: int, model: LoadedModel) -> int:
    """Counts tokens a piece at a time, and stops once there are more than enough."""
    count = 0
    for text in texts:
        for at in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[at : at + _PIECE_CHARACTERS]
            count += len(model.tokenizer.encode(piece, add_special=False, parse_special=True))
            count -= _CUT_TOKENS if at else 0
            if count > enough:
                return count
    return count


def _most_tokens(model: LoadedModel) -> int:
    return max(MOST_TOKENS, model.card.context_length)


def _too_many(model: LoadedModel) -> RequestError:
    return RequestError(f"the request has over {_most_tokens(model)} tokens in all; send it in parts")


@contextmanager
def naming(part: str) -> Iterator[None]:
    """Makes an error say which item of a batch it is about."""
    try:
        yield
    except PromptTooLongError as error:
        tokens, context = error.prompt_tokens, error.context_length
        raise PromptTooLongError(tokens, context, at_least=error.at_least, part=part) from None
    except RequestError as error:
        raise RequestError(f"{part}: {error}") from None


def check_each(request: Request, prompts: list[Prompt], field: str, model: LoadedModel) -> None:
    """Checks a request with each of its prompts, and names the one that is wrong."""
    for place, prompt in enumerate(prompts):
        with naming(f"{field} {place}"):
            model.check(replace(request.with_prompt(prompt), slot=None))


def each_prompt(prompts: GivenPrompts, field: str) -> Sequence[GivenPrompt | PromptObject]:
    """Lists one prompt or many. A list with a token id in it is one prompt, and any other list is many."""
    if not isinstance(prompts, list):
        return [prompts]
    if not prompts:
        raise RequestError(f"`{field}` is an empty list; send text or token ids")
    many = [each for each in prompts if not isinstance(each, int)]
    if len(many) == len(prompts):
        check_batch(len(many))
        return many
    parts = [each for each in prompts if isinstance(each, int | str)]
    if len(parts) < len(prompts):
        raise RequestError(
            f"`{field}` mixes token ids with lists or objects; put each prompt's ids in a list of its own"
        )
    return [parts]


def encode_each(prompts: GivenPrompts, field: str, model: LoadedModel, why_no_media: str) -> list[Prompt]:
    """Turns prompts without media into ids."""
    given, encoded = each_prompt(prompts, field), []
    for place, each in enumerate(given):
        with naming(f"{field} {place}") if len(given) > 1 else nullcontext():
            encoded.append(Prompt(encode(without_media(each, why_no_media), model)))
    return encoded


def without_media(prompt: GivenPrompt | PromptObject, why: str) -> GivenPrompt:
    """Gives an object's text. `why` is the cause and the fix if it holds more."""
    if not isinstance(prompt, PromptObject):
        return prompt
    if prompt.multimodal_data:
        raise RequestError(f"`multimodal_data` holds media, and {why}")
    given = prompt.content if prompt.prompt_string is None else prompt.prompt_string
    if given is None:
        raise RequestError("an object has neither `prompt_string` nor `content`; add one, or send a string")
    if isinstance(given, str):
        return given
    for place, part in enumerate(given):
        if not is_text_part(part):
            raise RequestError(f"`content[{place}]` is an image or another part without text, and {why}")
    return "".join(part["text"] for part in given)


def is_text_part(part: dict[str, Any]) -> bool:
    return part.get("type") == "text" and isinstance(part.get("text"), str)


def infill_prompt(
    before: list[GivenPrompt], after: GivenPrompt, files: Sequence[ExtraFile], model: LoadedModel
) -> list[int]:
    def plain(*parts: GivenPrompt) -> list[int]:
        return [t for part in parts for t in encode(part, model, add_special=False, parse_special=False)]

    def file_start(name: str) -> list[int]:
        return [marks["file"], *plain(f"{name}\n")] if "file" in marks else plain(_SNIPPET_MARK)

    tokenizer, marks = model.tokenizer, model.tokenizer.infill_ids
    check_infills(model.card)
    tokens = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
    # These two names are llama-server's, so that the prompt is the same.
    if "repository" in marks:
        tokens += [marks["repository"], *plain("myproject\n")]
    for file in files:
        tokens += file_start(file.filename or "tmp") + plain(file.text)
    if "file" in marks:
        tokens += file_start("filename")
    prefix, suffix = [marks["prefix"], *plain(*before)], [marks["suffix"], *plain(after)]
    return tokens + (suffix + prefix if model.card.suffix_first else prefix + suffix) + [marks["middle"]]
