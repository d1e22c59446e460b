"""Turns a small regular expression into an automaton, to learn how many states a lexer would need for it.

The automaton has a bit for each place in the expression that matches one character. It reads flags loosely, so it
serves for estimates and guesses, and never decides whether a value is valid.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import regex

from llmsrv.grammar.schema.patterns import CLASS, ESCAPE, for_python

_MOST_STATES = 300
_MOST_PLACES = 1000  # in all states together, since a state costs as much as it has places

_COUNT = re.compile(r"([*+?]|\{(\d{1,9})(,?)(\d{0,9})\})\??")
_GROUP = r"\((?:\?(?:[ims-]*[:)]|P?<\w+>))?"
_PART = re.compile(rf"\\x[0-9a-fA-F]{{2}}|\\u[0-9a-fA-F]{{4}}|{ESCAPE}|{CLASS}|{_GROUP}|{_COUNT.pattern}|.", re.S)
_SAMPLES = "".join(map(chr, range(128))) + "\xa0éÉя٣中😀"
_MOST_PARTS = 2000  # with each repetition spelled out


class _Piece(NamedTuple):
    first: int = 0
    last: int = 0
    may_be_empty: bool = True


class Automaton:
    """Raises ValueError for an expression that is too large, or that it cannot read."""

    def __init__(self, pattern: str) -> None:
        self._parts = [found[0] for found in _PART.finditer(pattern)]
        self._flags = regex.S | (regex.I if re.search(r"\(\?[ms]*i", pattern) else 0)
        self._at = self._steps = 0
        self._places: dict[str, int] = {}  # by the expression of their character
        self._next = [0]  # the places that may follow each place, of which the first is the start
        whole = self._then(_Piece(1, 1, may_be_empty=False), self._alternatives())
        if self._at < len(self._parts):
            raise ValueError(pattern)
        self._ends = whole.last
        self._characters = [(regex.compile(for_python(part), self._flags), bits) for part, bits in self._places.items()]
        samples = {each: self._matching(each) for each in {*_SAMPLES, *pattern}}
        self.states = self._count_states(set(samples.values()))
        has_codes = re.search(r"\\([pPu]|x[^0-7])", pattern)
        self.is_ascii = not has_codes and all(each.isascii() for each, places in samples.items() if places)

    def matches(self, text: str) -> bool:
        state, places = 1, {character: self._matching(character) for character in set(text)}
        for character in text:
            state = self._after(state) & places[character]
        return bool(state & self._ends)

    def has_any(self, characters: str) -> bool:
        """Tells whether any place matches one of the characters."""
        return any(map(self._matching, characters))

    def _matching(self, character: str) -> int:
        return sum(bits for expression, bits in self._characters if expression.fullmatch(character))

    def _after(self, state: int) -> int:
        places = 0
        for place in _bits(state):
            places |= self._next[place]
        return places

    def _count_states(self, characters: set[int]) -> int:
        seen, pending, size = {0, 1}, [1], 0
        while pending:
            after = self._after(pending.pop())
            fresh = {after & places for places in characters} - seen
            seen |= fresh
            pending += fresh
            size += sum(state.bit_count() for state in fresh)
            if len(seen) > _MOST_STATES or size > _MOST_PLACES:
                raise ValueError("too many states")
        return len(seen) - 1

    def _ahead(self) -> str:
        return self._parts[self._at] if self._at < len(self._parts) else ""

    def _alternatives(self) -> _Piece:
        piece = _Piece()
        while self._ahead() not in ("", "|", ")"):
            piece = self._then(piece, self._repeated())
        if self._ahead() != "|":
            return piece
        self._at += 1
        other = self._alternatives()
        return _Piece(piece.first | other.first, piece.last | other.last, piece.may_be_empty or other.may_be_empty)

    def _repeated(self) -> _Piece:
        start, copies = self._at, [self._single()]
        if not (count := _COUNT.fullmatch(self._ahead())):
            return copies[0]
        end, is_endless = self._at + 1, count[1] in ("*", "+") or bool(count[3] and not count[4])
        least = int(count[2] or ("1" if count[1] == "+" else "0"))
        for _ in range(1, int(count[4] or least)):
            self._at = start
            copies.append(self._single())
        self._at, piece = end, _Piece()
        if is_endless:
            self._then(copies[-1], copies[-1])
        for place, copy in reversed(list(enumerate(copies))):
            piece = self._then(copy, piece)
            if place >= least:
                piece = piece._replace(may_be_empty=True)
        return piece

    def _single(self) -> _Piece:
        part = self._ahead()
        self._at += 1
        self._steps += 1
        if self._steps > _MOST_PARTS or len(self._next) > _MOST_STATES or _COUNT.fullmatch(part):
            raise ValueError(part)
        if part in ("^", "$") or (part.startswith("(") and part.endswith(")")):
            return _Piece()
        if part.startswith("("):
            piece = self._alternatives()
            self._at += 1
            return piece
        bit = 1 << len(self._next)
        self._next.append(0)
        self._places[part] = self._places.get(part, 0) | bit
        return _Piece(bit, bit, may_be_empty=False)

    def _then(self, before: _Piece, after: _Piece) -> _Piece:
        for place in _bits(before.last):
            self._next[place] |= after.first
        return _Piece(
            before.first | (after.first if before.may_be_empty else 0),
            after.last | (before.last if after.may_be_empty else 0),
            before.may_be_empty and after.may_be_empty,
        )


def _bits(number: int) -> Iterator[int]:
    while number:
        yield (place := number.bit_length() - 1)
        number ^= 1 << place


@lru_cache(512)
def automaton_of(pattern: str) -> Automaton | None:
    """Gives the automaton of an expression for a whole text, if it is small."""
    try:
        return Automaton(pattern)
    except (ValueError, regex.error, RecursionError):
        return None
