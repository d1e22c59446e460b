"""A prompt: the tokens that the model reads, and the keys that the cache compares."""

from dataclasses import dataclass, field

from llmsrv.kv.media import Media
from llmsrv.kv.tenants import PLAIN_ROOT, Root
from llmsrv.system.errors import RequestError

_PIECE_TOKENS = 1 << 16  # `min` and `max` hold the GIL


@dataclass(frozen=True, slots=True)
class Prompt:
    """What the model is to read. Two prompts share KV only under one root, and only as far as their keys agree.

    A token is its own key. The keys of a medium come from its content, since all media have the same placeholders.
    """

    tokens: list[int]
    root: Root = PLAIN_ROOT
    media: tuple[Media, ...] = ()  # in order
    keys: list[int] = field(init=False, repr=False, compare=False)  # the very list `tokens`, if there are no media

    def __post_init__(self) -> None:
        keys, end = list(self.tokens) if self.media else self.tokens, 0
        for each in self.media:
            if not end <= each.start < each.stop <= len(keys):
                raise ValueError("a prompt's media overlap, or lie outside it")
            keys[each.start : each.stop], end = each.keys(), each.stop
        object.__setattr__(self, "keys", keys)

    def __len__(self) -> int:
        return len(self.tokens)


def check_token_ids(tokens: list[int], vocabulary_size: int) -> None:
    for at in range(0, len(tokens), _PIECE_TOKENS):
        piece = tokens[at : at + _PIECE_TOKENS]
        for token in (min(piece), max(piece)):
            if not 0 <= token < vocabulary_size:
                most = vocabulary_size - 1
                raise RequestError(f"{token} is not a token of this model, whose ids run from 0 to {most}")
