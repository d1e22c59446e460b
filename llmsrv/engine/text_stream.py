"""Turns a stream of token bytes into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
import re

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class StopFinder:
    """Passes text on up to a stop string, and holds back what may be the start of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = tuple(filter(None, stops))
        self._held = ""
        self.stop_word: str | None = None

    def add(self, text: str, *, last: bool = False) -> str:
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            # The one that ends first, so that the result does not depend on where tokens end.
            _, at, self.stop_word = min(found)
            return text[:at]
        safe = len(text) if last else min(_possible_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


class TextStream:
    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = StopFinder(stops)
        self._decoder = _Utf8Decoder("replace")

    @property
    def stop_word(self) -> str | None:
        return self._stops.stop_word

    @property
    def is_within_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def add(self, piece: bytes, *, last: bool = False) -> str:
        # A character that the token limit cuts in half is dropped, and not shown as a replacement mark.
        return self._stops.add(self._decoder.decode(piece), last=last)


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


def _possible_start(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
