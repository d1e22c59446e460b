"""Tells the markers that a template writes from the same characters in a client's text.

A marker is a token such as <|im_start|>, or any other tag that a template spells, such as <tool_response>. Each one in
the template's own text is put between two brackets that no client's text holds, and only these become tokens. The
client's text is left as it is, so it cannot make a marker however the template cuts, joins or changes it, and a
template that looks for one of its markers does not find it there.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

FindMarkers = Callable[[str], Iterable[tuple[int, int]]]

# The brackets are halves of surrogate pairs, which are not text.
_OPEN, _CLOSE = "\ud800", "\ud801"
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_BRACKET = re.compile(r"\\\\|\\u(d80[01])(?!\\ud[c-f])")
_TAG = re.compile(r"</?\w[\w:-]{0,62}>|<\|[\w:/-]{1,62}\|>")
_CHUNK = 1 << 18  # characters handled in one call, which holds the GIL
_LONGEST_ASSEMBLED = 1 << 16
_LONGEST_CACHED = 256


class Own(str):
    """A string that the template made from its literals and the roles alone, and that may be part of a marker."""

    __slots__ = ()

    def __new__(cls, text: str = "") -> str:  # type: ignore[misc]
        # Jinja gives the result of `format` the type of its subject, whatever went into it.
        return text

    def __str__(self) -> str:
        return self

    def __reduce__(self) -> tuple[Callable[[str], "Own"], tuple[str]]:
        return own, (str.__str__(self),)


class TemplateList(list[Any]):
    """A list that a template began empty. It holds nothing of a request's at first, so the template may change it."""


def no_markers(text: str) -> Iterable[tuple[int, int]]:
    """Stands for the search of a vocabulary that has no markers."""
    return ()


def own(text: str) -> Own:
    return str.__new__(Own, text)


def marked(marker: str) -> str:
    """Returns a marker as the template's own, for text that llmsrv adds to a message."""
    return f"{_OPEN}{marker}{_CLOSE}"


def unmarked(text: str) -> str:
    if len(text) > _CHUNK:
        return "".join(unmarked(text[at : at + _CHUNK]) for at in range(0, len(text), _CHUNK))
    return text.replace(_OPEN, "").replace(_CLOSE, "")


def printed(value: Any) -> str:
    """Does what `str` does, but keeps the brackets of the strings in a list or a dict."""
    return with_brackets_restored(str(value)) if isinstance(value, list | tuple | dict) else str(value)


def with_brackets_restored(escaped: str) -> str:
    """Undoes what `repr` and ASCII-only JSON do to the brackets. Both double a client's backslashes."""
    if r"\ud80" not in escaped:
        return escaped
    return _ESCAPED_BRACKET.sub(lambda match: chr(int(match[1], 16)) if match[1] else match[0], escaped)


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_with_strings(key, change): _with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_strings(item, change) for item in value]
    return value


def client_text(value: Any) -> Any:
    """Copies a client's JSON value, with U+FFFD for any half of a surrogate pair, so that it holds no bracket."""
    return _with_strings(value, _without_surrogates)


def _without_surrogates(text: str) -> str:
    try:
        text.encode()  # far quicker than a search
    except UnicodeEncodeError:
        return "".join(_SURROGATE.sub("\ufffd", text[at : at + _CHUNK]) for at in range(0, len(text), _CHUNK))
    return text


class Prompt(NamedTuple):
    text: str
    markers: dict[int, int]  # the start and the end of each one that the template wrote


def as_prompt(text: str) -> Prompt:
    """Takes the brackets out of a rendered text, and notes where they were."""
    markers: dict[int, int] = {}
    start = place = 0  # of the part that follows an opening bracket, with and without the brackets
    while start <= len(text):
        if (end := text.find(_OPEN, start)) < 0:
            end = len(text)
        if start and (closer := text.find(_CLOSE, start, end)) > start:
            markers[place] = place + closer - start
        place += end - start - text.count(_CLOSE, start, end)
        start = end + 1
    return Prompt(unmarked(text), markers)


def count_markers(text: str) -> int:
    return text.count(_OPEN)


class Marking:
    """Marks the markers of one vocabulary. Threads may share it."""

    def __init__(self, find_markers: FindMarkers) -> None:
        self._find_markers = find_markers
        self._short_run = lru_cache(1024)(lambda run: own(self.mark(run)))  # every turn has the same few

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Yields the start and the end of each of the vocabulary's markers, and of each tag between them."""
        place = 0
        for start, end in self._find_markers(text):
            yield from (match.span() for match in _TAG.finditer(text, place, start))
            yield start, end
            place = end
        yield from (match.span() for match in _TAG.finditer(text, place))

    def mark(self, text: str) -> str:
        """Marks every marker in a text that no client wrote."""
        text = unmarked(text)
        pieces: list[str] = []
        place = 0
        for start, end in self.spans(text):
            pieces += text[place:start], marked(text[start:end])
            place = end
        return "".join([*pieces, text[place:]])

    def mark_value(self, value: Any) -> Any:
        """Marks every marker in a JSON value that no client wrote."""
        return _with_strings(value, self.literal)

    def literal(self, text: str) -> Own:
        # A word may be a key to look up. If it is a marker too, it is marked when it is written out.
        return own(text if text.isidentifier() else self.mark(text))

    def derived(self, result: Any, subject: Any, given: Iterable[Any]) -> Any:
        """Takes the result of a filter or a method for the template's own, if all that went into it is."""
        if type(result) is str and len(result) <= _LONGEST_ASSEMBLED and _is_own(subject) and all(map(_is_own, given)):
            return self.literal(result)
        return result

    def join(self, pieces: Iterable[str]) -> str:
        """Joins strings, and marks what the template's own spell together, as in '<|' + role + '|>'."""
        runs: list[str] = []
        for kind, alike in groupby(filter(None, pieces), type):
            run = "".join(alike)
            runs.append(self._own_run(run) if kind is Own else run)
        return runs[0] if len(runs) == 1 else "".join(runs)

    def _own_run(self, run: str) -> str:
        if len(run) <= _LONGEST_CACHED:
            return self._short_run(run)
        return own(self.mark(run)) if len(run) <= _LONGEST_ASSEMBLED else run


def _is_own(value: Any) -> bool:
    return type(value) is Own or (type(value) in (list, tuple, TemplateList) and all(map(_is_own, value)))
