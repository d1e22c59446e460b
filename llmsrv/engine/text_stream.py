"""Turns a stream of token bytes into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
import re

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = tuple(filter(None, stops))
        self._decoder = _Utf8Decoder("replace")
        self._held = ""
        self.stop_word: str | None = None

    @property
    def is_within_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def add(self, piece: bytes, *, last: bool = False) -> str:
        # A character that the token limit cuts in half is dropped, and not shown as a replacement mark.
        text = self._held + self._decoder.decode(piece)
        if not self._stops:
            return text
        if found := first_stop(text, self._stops):
            at, self.stop_word = found
            return text[:at]
        safe = len(text) if last else possible_stop(text, self._stops)
        self._held = text[safe:]
        return text[:safe]


class IndentLimit:
    """Cuts the text where a line, other than the first, turns out to be indented too little. An empty one is."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._indent: int | None = None  # of the current line so far; None once it is past its indentation
        self.reached = False

    def add(self, text: str) -> str:
        for part in re.finditer(r"([ \t]+)|(\n)|[^ \t\n]+", text):
            if part[1]:
                self._indent = None if self._indent is None else self._indent + len(part[1])
            elif self._indent is not None and self._indent < self._least:
                self.reached = True
                return text[: part.start()]
            else:
                self._indent = 0 if part[2] else None
        return text


def first_stop(text: str, stops: tuple[str, ...]) -> tuple[int, str] | None:
    """Finds the stop string that ends first, so that the result does not depend on where tokens end, and its start."""
    found = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
    return min(found)[1:] if found else None


def possible_stop(text: str, stops: tuple[str, ...]) -> int:
    """Gives the first place from which more text could complete a stop string, or else the text's length."""
    return min(_possible_start(text, stop) for stop in stops)


def _possible_start(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
