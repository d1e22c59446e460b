"""Lets a parser read text that is still arriving as if it were all there.

A parser is a generator that yields whenever it needs more text. No method's result depends on where the text was
cut, and nothing is read twice, so every parser built on them is independent of chunking and linear in time.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Emit = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """What began like a tool call is not one."""


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self.transcript: list[str] | None = None  # while it is a list, all that is consumed is added to it
        self._text = ""
        self._at = 0

    def push(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def take(self, count: int) -> str:
        piece = self._text[self._at : self._at + count]
        self._at += len(piece)
        if self.transcript is not None:
            self.transcript.append(piece)
        return piece

    def peek(self, count: int = 1) -> Reading[str]:
        """Returns the next `count` characters without consuming them, or fewer at the end of the text."""
        while len(self._text) - self._at < count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def sees(self, literal: str) -> Reading[bool]:
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self.ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def skip(self, literal: str) -> Reading[bool]:
        if found := (yield from self.sees(literal)):
            self.take(len(literal))
        return found

    def skip_closer(self, closer: str) -> Reading[None]:
        """Skips white space and a closer, or as much of the closer as came before the token limit cut it short."""
        yield from self.space()
        if (yield from self.sees(closer)) or closer.startswith(self._text[self._at : self._at + len(closer)]):
            self.take(len(closer))

    def expect(self, literal: str) -> Reading[None]:
        """Skips any white space and then the literal, and raises MalformedError if that is not there."""
        yield from self.space()
        if not (yield from self.skip(literal)):
            raise MalformedError

    def stream(self, run: re.Pattern[str], emit: Emit) -> Reading[None]:
        """Emits the text that `run` matches as it arrives. `run` is a class of characters followed by a star."""
        while True:
            if found := run.match(self._text, self._at):
                emit(self.take(found.end() - self._at))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def collect(self, run: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.stream(run, pieces.append)
        return "".join(pieces)

    def space(self) -> Reading[str]:
        return self.collect(_SPACE)

    def until(self, marker: str, emit: Emit) -> Reading[bool]:
        """Emits the text before the marker, or else all the rest, and returns whether the marker was found."""
        while (found := self._text.find(marker, self._at)) < 0:
            if self.ended:
                emit(self.take(len(self._text)))
                return False
            emit(self.take(self._start_of_partial(marker) - self._at))
            yield
        emit(self.take(found - self._at))
        return True

    def rest(self, emit: Emit) -> Reading[None]:
        while True:
            emit(self.take(len(self._text)))
            if self.ended:
                return
            yield

    def _start_of_partial(self, marker: str) -> int:
        place = max(self._at, len(self._text) - len(marker) + 1)
        while (place := self._text.find(marker[0], place)) >= 0:
            if marker.startswith(self._text[place:]):
                return place
            place += 1
        return len(self._text)
