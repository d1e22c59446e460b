"""Lets a parser read text that is still arriving as if it were all there.

A parser is a generator that yields whenever it needs more text. No method's result depends on where the text was
cut, and little is read twice, so every parser built on them is independent of chunking and linear in time.
"""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from llmsrv.chat.calls.phrases import ANY, ANY_CHARACTER, words

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Emit = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_ANY_WORD = re.compile(f"{ANY_CHARACTER}*")


class MalformedError(Exception):
    """What began like a tool call is not one."""


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self._records: list[list[str]] = []
        self._text = ""
        self._at = 0

    def push(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def take(self, count: int) -> str:
        piece = self._text[self._at : self._at + count]
        self._at += len(piece)
        for record in self._records:
            record.append(piece)
        return piece

    @contextmanager
    def recording(self) -> Iterator[list[str]]:
        """Gives a list, to which all that is consumed meanwhile is added."""
        self._records.append([])
        try:
            yield self._records[-1]
        finally:
            self._records.pop()

    def unread(self, text: str) -> None:
        """Puts back the text that was consumed last."""
        if text and self._text.endswith(text, 0, self._at):
            self._at -= len(text)
        elif text:
            self._text, self._at = text + self._text[self._at :], 0
        for record in self._records:
            record[:] = ["".join(record).removesuffix(text)]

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

    def which(self, literals: tuple[str, ...]) -> Reading[str]:
        """Returns the longest of the literals that comes next, without consuming it, or an empty text."""
        while not self.ended and self._may_begin(literals, self._at):
            yield
        return max((each for each in literals if self._text.startswith(each, self._at)), key=len, default="")

    def phrase(self, phrase: str) -> Reading[str]:
        """Reads a phrase, or raises MalformedError. Returns the word that stood for its last ANY."""
        found = ""
        for word in words(phrase):
            if word.space:
                yield from self.space()
            for place, literal in enumerate(word.text.split(ANY)):
                if place and not (found := (yield from self.collect(_ANY_WORD))):
                    raise MalformedError
                if not (yield from self.skip(literal)):
                    raise MalformedError
        return found

    def skip_phrase(self, phrase: str) -> Reading[bool]:
        """Skips white space and a phrase, or else nothing."""
        with self.recording() as read, suppress(MalformedError):
            yield from self.space()
            yield from self.phrase(phrase)
            return True
        self.unread("".join(read))
        return False

    def skip_closer(self, closer: str) -> Reading[None]:
        """Skips white space and those words of a closer that are there, even if the token limit cut the last short."""
        for text, _ in words(closer):
            yield from self.space()
            if (yield from self.sees(text)) or text.startswith(self._text[self._at : self._at + len(text)]):
                self.take(len(text))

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
        return bool((yield from self.until_any((marker,), emit)))

    def until_any(self, markers: tuple[str, ...], emit: Emit) -> Reading[str]:
        """Emits the text before the first marker, or else all the rest, and returns the longest marker there."""
        pattern = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
        firsts, longest = {marker[0] for marker in markers}, max(map(len, markers), default=0)
        while True:
            found = pattern.search(self._text, self._at)
            end = found.start() if found else len(self._text)
            places = range(max(self._at, len(self._text) - longest + 1), min(end + 1, len(self._text)))
            unsure = (place for place in places if self._text[place] in firsts and self._may_begin(markers, place))
            held = None if self.ended else next(unsure, None)
            emit(self.take((end if held is None else held) - self._at))
            if held is None and (found or self.ended):
                return found[0] if found else ""
            yield

    def _may_begin(self, literals: tuple[str, ...], place: int) -> bool:
        """Tells whether the text from this place on is the unfinished start of some literal."""
        length = len(self._text) - place
        return any(length < len(literal) and literal.startswith(self._text[place:]) for literal in literals)
