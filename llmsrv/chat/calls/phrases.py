"""Splits the fixed texts of a call format into words, in the same way for the parser and the grammar.

A phrase is such a text as the template writes it. Models vary the white space around its tags, so there it is optional.
"""

import re
from functools import lru_cache
from typing import NamedTuple

# In a phrase, this stands for a word that llmsrv does not need, such as a call's id or its number.
ANY = "\ufffc"
ANY_CHARACTER = r"[a-zA-Z0-9_.:\/-]"
TAG = r"<[^<>\[\]\s]{1,64}>|\[/?[A-Z][A-Z_ ]{2,62}\]"

_ATOM = re.compile(rf"{TAG}|\s+|\w+|.", re.S)
_TAG = re.compile(TAG)
_OPENING, _CLOSING = "<[{", ">]},"


class Word(NamedTuple):
    text: str  # empty for the white space that ends a phrase
    space: int  # how much white space may come before it: the template's, or 1 before a tag


def atoms(text: str) -> list[str]:
    """Splits a text into whole tags, runs of white space or of letters, and other characters."""
    return _ATOM.findall(text)


def is_tag(text: str) -> bool:
    return _TAG.fullmatch(text) is not None


@lru_cache(1024)
def words(phrase: str) -> tuple[Word, ...]:
    found: list[Word] = []
    text, space = "", 0
    parts = atoms(phrase)
    for before, part, after in zip(["", *parts], parts, [*parts[1:], ""], strict=False):
        if part.isspace() and (not before or not after or before[-1] in f"{_CLOSING}[" or after[0] in f"{_OPENING}]"):
            found += [Word(text, space)] if text else []
            text, space = "", len(part)
        elif text and ((is_tag(before) and part[0] in _OPENING) or (before in "]}" and (is_tag(part) or part == "`"))):
            found.append(Word(text, space))
            text, space = part, 1
        else:
            if not text and part[0] == "<":
                space = max(space, 1)
            text += part
    return (*found, Word(text, space)) if text or space else tuple(found)


def first_word(phrase: str) -> str:
    """Gives the fixed text with which a phrase starts, after any white space."""
    return words(phrase)[0].text.partition(ANY)[0] if phrase else ""
