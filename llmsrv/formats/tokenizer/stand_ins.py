"""Gives a stand-in to each character that a vocabulary cannot spell, which the encoder would otherwise drop.

Refusing the text would end a chat for good, since a client sends its history again. A byte-level vocabulary's unknown
token is no choice either: it is usually the token that ends a text.
"""

from collections.abc import Collection, Iterable

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers

from llmsrv.formats.tokenizer.markers import HARD_BREAK

_REPLACEMENT = "\ufffd"
_NEVER_IN_UTF8 = frozenset({0xC0, 0xC1, *range(0xF5, 0x100)})
_CODE_POINTS = 0x110000
# For each length in UTF-8: its first code point, the first beyond it, and the high bits of its first byte.
_UTF8_FORMS = ((0, 0x80, 0), (0x80, 0x800, 0xC0), (0x800, 0x10000, 0xE0), (0x10000, _CODE_POINTS, 0xF0))


def replace_missing_bytes(tokenizer: Tokenizer, missing: Collection[int]) -> None:
    """Makes byte-level BPE read a character as U+FFFD if one of its bytes has no token."""
    if _NEVER_IN_UTF8.issuperset(missing):
        return
    lacks = np.isin(np.arange(256), list(missing))
    lost = np.zeros(_CODE_POINTS, bool)
    for trailing, (first, beyond, lead) in enumerate(_UTF8_FORMS):
        codes = np.arange(first, beyond, dtype=np.int32)
        lost[first:beyond] = lacks[lead | codes >> 6 * trailing]
        for place in range(trailing):
            lost[first:beyond] |= lacks[0x80 | codes >> 6 * place & 0x3F]
    lost[0xD800:0xE000] = False
    lost[list(map(ord, HARD_BREAK))] = False
    edges = np.flatnonzero(np.diff(lost, prepend=False, append=False)).reshape(-1, 2).tolist()
    ranges = "".join(rf"\x{{{first:x}}}-\x{{{beyond - 1:x}}}" for first, beyond in edges)
    _replace_first(tokenizer, f"[{ranges}]", "?" if lost[ord(_REPLACEMENT)] else _REPLACEMENT)


def replace_missing_characters(tokenizer: Tokenizer, vocabulary: Collection[str]) -> None:
    """Gives missing characters a stand-in, for SentencePiece with neither byte tokens nor an unknown token."""
    known = _listed([" ", *HARD_BREAK, *(token for token in vocabulary if len(token) == 1)])
    _replace_first(tokenizer, f"[^{known}]", _REPLACEMENT if _REPLACEMENT in vocabulary else "?")


def _listed(characters: Iterable[str]) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in characters)


def _replace_first(tokenizer: Tokenizer, pattern: str, stand_in: str) -> None:
    step = normalizers.Replace(Regex(pattern), stand_in)
    tokenizer.normalizer = normalizers.Sequence([step, *filter(None, [tokenizer.normalizer])])
