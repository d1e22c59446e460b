"""Every shape of prompt, to token ids."""

from collections.abc import Sequence

from msgspec import Struct

from llmsrv.engine.core import check_token_ids
from llmsrv.engine.request import Request
from llmsrv.errors import NotEnabledError, PromptTooLongError, RequestError
from llmsrv.http.fields import check_batch
from llmsrv.http.state import Served

Prompt = str | list[int | str]
Prompts = str | list[int | str | list[int | str]]

_SNIPPET_MARK = "\n\n--- snippet ---\n\n"


class ExtraFile(Struct):
    text: str
    filename: str | None = None


def encode(prompt: Prompt, state: Served, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
    """BOS is added only to a prompt that starts with text."""
    tokens: list[int] = []
    for place, part in enumerate([prompt] if isinstance(prompt, str) else prompt):
        if isinstance(part, int):
            tokens.append(part)
        else:
            tokens += state.tokenizer.encode(part, add_special=add_special and place == 0, parse_special=parse_special)
    check_token_ids(tokens, len(state.tokenizer.pieces))
    return tokens


def check_could_fit(characters: int, state: Served) -> None:
    """Refuses a text that cannot fit however it is cut, without the seconds that cutting it would take."""
    if characters > 1 << 20 and (least := characters // state.longest_piece) >= state.window:
        raise PromptTooLongError(least, state.window, at_least=True)


def checked_part(request: Request, part: str, state: Served) -> Request:
    """One input of several, which is named if it is too long."""
    try:
        state.service.engine.check(request)
    except PromptTooLongError as error:
        raise PromptTooLongError(error.prompt_tokens, error.window, part=part) from None
    return request


def encode_to_fit(prompt: Prompt, state: Served, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
    characters = len(prompt) if isinstance(prompt, str) else sum(len(part) for part in prompt if isinstance(part, str))
    check_could_fit(characters, state)
    return encode(prompt, state, add_special=add_special, parse_special=parse_special)


def encode_each(prompts: Prompts, field: str, state: Served) -> list[list[int]]:
    """A list with a token id in it is one prompt, and any other list is many."""
    if isinstance(prompts, str):
        return [encode_to_fit(prompts, state)]
    if not prompts:
        raise RequestError(f"`{field}` is an empty list; send text or token ids")
    many = [each for each in prompts if not isinstance(each, int)]
    if len(many) == len(prompts):
        check_batch(len(many))
        return [encode_to_fit(each, state) for each in many]
    parts = [each for each in prompts if not isinstance(each, list)]
    if len(parts) < len(prompts):
        raise RequestError(f"`{field}` mixes token ids with lists; put each prompt's ids in a list of its own")
    return [encode_to_fit(parts, state)]


def can_infill(state: Served) -> bool:
    return state.tokenizer.infill_ids.keys() >= {"prefix", "suffix", "middle"}


def infill_prompt(before: list[Prompt], after: Prompt, files: Sequence[ExtraFile], state: Served) -> list[int]:
    def plain(*parts: Prompt) -> list[int]:
        return [t for part in parts for t in encode_to_fit(part, state, add_special=False, parse_special=False)]

    def file_start(name: str) -> list[int]:
        return [marks["file"], *plain(f"{name}\n")] if "file" in marks else plain(_SNIPPET_MARK)

    tokenizer, marks = state.tokenizer, state.tokenizer.infill_ids
    if not can_infill(state):
        raise NotEnabledError("this model has no fill-in-the-middle tokens; serve a code model that has them")
    tokens = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
    # These two names are llama-server's, so that the prompt is the same.
    if "repository" in marks:
        tokens += [marks["repository"], *plain("myproject\n")]
    for file in files:
        tokens += file_start(file.filename or "tmp") + plain(file.text)
    if "file" in marks:
        tokens += file_start("filename")
    prefix, suffix = [marks["prefix"], *plain(*before)], [marks["suffix"], *plain(after)]
    return tokens + (suffix + prefix if state.features.suffix_first else prefix + suffix) + [marks["middle"]]
