"""Every shape of prompt, to token ids."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct

from llmsrv.engine.request import Request
from llmsrv.engine.step_loop import check_token_ids
from llmsrv.http.api.fields import check_batch
from llmsrv.http.caller import borrowing, caller
from llmsrv.http.current_model import Served
from llmsrv.system.errors import NotEnabledError, PromptTooLongError, RequestError

Prompt = str | list[int | str]
Prompts = str | list[int | str | list[int | str]]

MOST_TOKENS = 1 << 20  # in all of a request's prompts, unless the window is larger

_LONG_TEXT_BYTES = 1 << 20
_PIECE_CHARACTERS = 1 << 17
_CUT_TOKENS = 64  # that cutting a text in two may add, with room to spare
_TOKENIZER_BYTES = 32  # that the tokenizer may need for each byte of a text
_TOKEN_BYTES = 8
_SNIPPET_MARK = "\n\n--- snippet ---\n\n"


class ExtraFile(Struct):
    text: str
    filename: str | None = None


def encode(
    prompt: Prompt, state: Served, *, add_special: bool = True, parse_special: bool = True, must_fit: bool = True
) -> list[int]:
    """BOS is added only to a prompt that starts with text."""
    tokens: list[int] = []
    parts: Sequence[int | str] = [prompt] if isinstance(prompt, str) else prompt
    with tokenizing([part for part in parts if isinstance(part, str)], state, must_fit=must_fit):
        for place, part in enumerate(parts):
            if isinstance(part, int):
                tokens.append(part)
            else:
                first = add_special and place == 0
                tokens += state.tokenizer.encode(part, add_special=first, parse_special=parse_special)
    check_token_ids(tokens, len(state.tokenizer.pieces))
    return kept(tokens, state, must_fit=must_fit)


@contextmanager
def tokenizing(texts: Sequence[str], state: Served, *, must_fit: bool = True) -> Iterator[None]:
    """Checks texts, and charges for what the tokenizer needs while it reads them."""
    size = check_length(texts, state, must_fit=must_fit)
    with borrowing(size * _TOKENIZER_BYTES, "the tokenizing of its text", "send less"):
        yield


def check_length(texts: Sequence[str], state: Served, *, must_fit: bool = True) -> int:
    """Refuses texts with far too many tokens, without the cost of making them all. Returns their size in bytes."""
    size = sum(len(text) if text.isascii() else len(text.encode(errors="replace")) for text in texts)
    if size > _LONG_TEXT_BYTES:
        most = state.context_length - 1 if must_fit else _most_tokens(state)
        least = sum(map(len, texts)) // state.longest_piece
        if (least := least if least > most else _least_tokens(texts, most, state)) > most:
            raise PromptTooLongError(least, state.context_length, at_least=True) if must_fit else _too_many(state)
    return size


def kept(tokens: list[int], state: Served, *, must_fit: bool = True) -> list[int]:
    """Counts a prompt toward its request's total, and charges for it."""
    caller().prompt_tokens += len(tokens)
    if caller().prompt_tokens > _most_tokens(state):
        too_long = must_fit and len(tokens) >= state.context_length
        raise PromptTooLongError(len(tokens), state.context_length) if too_long else _too_many(state)
    caller().account.charge(len(tokens) * _TOKEN_BYTES, "its prompts", "send fewer at once")
    return list(map(state.token_ids.__getitem__, tokens))


def _least_tokens(texts: Sequence[str], enough: int, state: Served) -> int:
    """Counts tokens a piece at a time, and stops once there are more than enough."""
    count = 0
    for text in texts:
        for at in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[at : at + _PIECE_CHARACTERS]
            count += len(state.tokenizer.encode(piece, add_special=False, parse_special=True))
            count -= _CUT_TOKENS if at else 0
            if count > enough:
                return count
    return count


def _most_tokens(state: Served) -> int:
    return max(MOST_TOKENS, state.context_length)


def _too_many(state: Served) -> RequestError:
    return RequestError(f"the request has over {_most_tokens(state)} tokens in all; send it in parts")


def checked_part(request: Request, part: str, state: Served) -> Request:
    """One input of several, which is named if it is too long."""
    try:
        state.service.engine.check(request)
    except PromptTooLongError as error:
        raise PromptTooLongError(error.prompt_tokens, error.context_length, part=part) from None
    return request


def encode_each(prompts: Prompts, field: str, state: Served) -> list[list[int]]:
    """A list with a token id in it is one prompt, and any other list is many."""
    if isinstance(prompts, str):
        return [encode(prompts, state)]
    if not prompts:
        raise RequestError(f"`{field}` is an empty list; send text or token ids")
    many = [each for each in prompts if not isinstance(each, int)]
    if len(many) == len(prompts):
        check_batch(len(many))
        return [encode(each, state) for each in many]
    parts = [each for each in prompts if not isinstance(each, list)]
    if len(parts) < len(prompts):
        raise RequestError(f"`{field}` mixes token ids with lists; put each prompt's ids in a list of its own")
    return [encode(parts, state)]


def can_infill(state: Served) -> bool:
    return state.tokenizer.infill_ids.keys() >= {"prefix", "suffix", "middle"}


def infill_prompt(before: list[Prompt], after: Prompt, files: Sequence[ExtraFile], state: Served) -> list[int]:
    def plain(*parts: Prompt) -> list[int]:
        return [t for part in parts for t in encode(part, state, add_special=False, parse_special=False)]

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
