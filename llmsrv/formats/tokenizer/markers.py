"""Finds a vocabulary's markers in text, and keeps the encoder from reading them as tokens.

A marker is a token that gives a prompt its structure, such as <|im_start|> or <think>. The encoder looks for added
tokens first, and normalizes the rest afterwards. So a marker stays text if something is put inside it that the
normalizer takes out again, and that adds no token, no token boundary and no SentencePiece space.
"""

import re
import secrets
from collections.abc import Collection, Mapping

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from llmsrv.formats.tokenizer.marker_finder import MarkerFinder

# Other added tokens are ordinary text: runs of spaces, a fine-tune's new words, and Gemma's tags of HTML.
_BRACKETED = re.compile(r"[<>\[\]|\uff5c\u25c1\u25b7]")
_NAMED = re.compile(r"^<\||\|>$|[^\W\d]")
_HTML = re.compile(
    "</?(a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|span|strong|sub|sup"
    "|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


def _unguessable(lead: str) -> str:
    """Returns a noncharacter and four random private ones. No reply shows them, so no client can type them."""
    return lead + "".join(chr(0xE000 + secrets.randbelow(6400)) for _ in range(4))


_SOFT_BREAK = _unguessable("\ufdd0")
# This one ends a token. It is for a marker that merges would build, or that is looked for after normalizing.
HARD_BREAK = _unguessable("\ufdd1")


def looks_like_marker(text: str) -> bool:
    """Tells whether an added token is a marker, where the files do not call it a control token."""
    return bool(_BRACKETED.search(text) and _NAMED.search(text) and not _HTML.fullmatch(text))


def add_break_removal(tokenizer: tokenizers.Tokenizer) -> None:
    """Adds the steps that take the breaks out again. Text without breaks keeps its tokens."""
    normalizer, pre_tokenizer = normalizers.Replace(_SOFT_BREAK, ""), pre_tokenizers.Split(HARD_BREAK, "removed")
    tokenizer.normalizer = normalizers.Sequence([normalizer, *filter(None, [tokenizer.normalizer])])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizer, *filter(None, [tokenizer.pre_tokenizer])])


def outside_breaks(text: str, place: int) -> int:
    """Moves a place where text is to be cut back to the start of any break that it falls in."""
    reach = len(_SOFT_BREAK) - 1
    found = max(text.find(each, place - reach, place + reach) for each in (_SOFT_BREAK, HARD_BREAK))
    return place if found < 0 else found


class Markers:
    """The markers of one encoder. Threads may share it."""

    def __init__(self, encoder: tokenizers.CompiledTokenizer, known_ids: Collection[int]) -> None:
        """Takes `known_ids` for markers, whatever they look like."""
        self._breaks: dict[str, str] = {}
        for index, token in encoder.added_tokens.items():
            spelling = token.content.lstrip("\u2581")  # a client may type SentencePiece's space as a space
            if len(spelling.strip()) < 2 or not (index in known_ids or looks_like_marker(spelling)):
                continue
            broken = token.content.replace(spelling, spelling[0] + _SOFT_BREAK + spelling[1:])
            trials = (encoder.encode(before + broken, add_special_tokens=False).ids for before in ("", "\n"))
            if token.normalized or any(index in ids for ids in trials):
                self._breaks[spelling] = HARD_BREAK
            else:
                self._breaks.setdefault(spelling, _SOFT_BREAK)
        self.find = MarkerFinder(self._breaks)

    def as_text(self, text: str, kept: Mapping[int, int]) -> str:
        """Breaks every marker, but for those whose start and end are in `kept`."""
        pieces: list[str] = []
        place = copied = 0
        while match := self.find.search(text, place):
            start, end = match.span()
            if kept.get(start) == end:
                place = end
                continue
            # The text after a kept marker may make a longer one of it.
            place = kept[start] if start in kept and text[start : kept[start]] in self._breaks else start + 1
            pieces += text[copied:place], self._breaks[match[0]]
            copied = place
        return "".join([*pieces, text[copied:]])
