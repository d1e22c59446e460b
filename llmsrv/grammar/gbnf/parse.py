"""Reads GBNF as llama.cpp does."""

import re
from collections.abc import Sequence
from typing import NoReturn

from llmsrv.grammar.gbnf.nodes import (
    EMPTY,
    NOTHING,
    Characters,
    Node,
    Reference,
    Rules,
    Tokens,
    choice,
    references,
    repeat,
    series,
)
from llmsrv.system.errors import RequestError

MOST_RULES = 4096
DEEPEST = 64
MOST_REPEATS = 100_000

_LAST_CODE = 0x10FFFF
_SCALARS = ((0, 0xD7FF), (0xE000, _LAST_CODE))  # surrogates are in no text
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {mark: mark for mark in '\\"[]-'}
_UNKNOWN_ESCAPE = r"unknown escape; use \n \r \t \\ \" \[ \] \- \xHH \uHHHH or \UHHHHHHHH"
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*+")
_NAME = re.compile(r"[A-Za-z0-9_-]+")
_NUMBER = re.compile(r"[0-9]+")
_HEX_ESCAPE = re.compile(r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})")
_TOKEN = re.compile(r"(!?)(<\[([0-9]{1,9})\]>|<[^>]*>)")


def parse(text: str, pieces: Sequence[bytes], end_ids: frozenset[int]) -> Rules:
    rules = _Parser(text, pieces, end_ids).rules()
    if "root" not in rules:
        raise RequestError("the grammar has no rule named `root`; add `root ::= ...`, where the text starts")
    for body in rules.values():
        for name in references(body):
            if name not in rules:
                raise RequestError(f"the grammar uses the rule `{name[:80]}` but does not define it; add or rename it")
    return rules


class _Parser:
    def __init__(self, text: str, pieces: Sequence[bytes], end_ids: frozenset[int]) -> None:
        self._text, self._at = text, 0
        self._pieces, self._end_ids = pieces, end_ids
        self._open_groups = 0
        self._letters: dict[int, Node] = {}
        self._classes: dict[str, Node] = {}  # by spelling, so that a repeated one is the same node
        self._token_ids: dict[bytes, int] = {}

    def rules(self) -> Rules:
        rules: Rules = {}
        while self._match(_SPACE_AND_LINES) and self._peek():
            name = self._match(_NAME) or self._fail("expected the name of a rule; to go on over lines, use ( )")
            self._skip_space()
            self._expect("::=")
            rules[name[0]] = self._alternatives()
            if self._peek() not in ("", "\r", "\n"):
                self._fail("expected the end of the line; put text in double quotes")
            if len(rules) > MOST_RULES:
                self._fail(f"a grammar may have at most {MOST_RULES} rules")
        return rules

    def _alternatives(self) -> Node:
        options: list[Node] = []
        while not options or self._take("|"):
            self._match(_SPACE_AND_LINES)
            items = []
            while item := self._item():
                items.append(self._repeated(item))
            options.append(series(items))
        return choice(options)

    def _item(self) -> Node | None:
        if self._take('"'):
            letters = []
            while not self._take('"'):
                if (code := self._code()) not in self._letters:
                    self._letters[code] = _characters([(code, code)], negated=False)
                letters.append(self._letters[code])
            return series(letters)
        if self._take("["):
            return self._class()
        if self._take("."):
            return _characters([], negated=True)
        if self._take("("):
            self._open_groups += 1
            self._check_depth(self._open_groups)
            group = self._alternatives()
            self._expect(")")
            self._open_groups -= 1
            return group
        if token := self._match(_TOKEN):
            return self._token(token)
        return Reference(name[0]) if (name := self._match(_NAME)) else None

    def _class(self) -> Node:
        start, negated, ranges = self._at, self._take("^"), []
        while not self._take("]"):
            low = self._code()
            is_range = not self._text.startswith("-]", self._at) and self._take("-")
            ranges.append((low, self._code() if is_range else low))
        return self._classes.setdefault(self._text[start : self._at], _characters(ranges, negated) if ranges else EMPTY)

    def _code(self) -> int:
        if not (letter := self._peek()):
            self._fail('a string or a character class is not closed; add its `"` or `]`')
        if letter == "\\":
            if escape := self._match(_HEX_ESCAPE):
                return int(escape[0][2:], 16)
            self._at += 1
            letter = _ESCAPES.get(self._peek()) or self._fail(_UNKNOWN_ESCAPE)
        self._at += 1
        return ord(letter)

    def _token(self, found: re.Match[str]) -> Node:
        negated, spelling, number = found.groups()
        if not number and not self._token_ids:
            self._token_ids = {piece: token for token, piece in enumerate(self._pieces) if piece.startswith(b"<")}
        token = int(number) if number else self._token_ids.get(spelling.encode(errors="replace"), -1)
        if not 0 <= token < len(self._pieces):
            self._fail(f"{spelling[:80]} is not a token of this model; put text in double quotes")
        # "Any other token" must not let the text end before the grammar does.
        return Tokens(sorted({token, *self._end_ids}), True) if negated else Tokens([token], False)

    def _repeated(self, item: Node) -> Node:
        while True:
            self._check_depth(item.depth)
            self._skip_space()
            if bounds := _OPERATORS.get(self._peek()):
                self._at += 1
                item = repeat(item, *bounds)
            elif self._take("{"):
                item = repeat(item, *self._bounds())
            else:
                return item

    def _bounds(self) -> tuple[int, int | None]:
        if (least := self._count()) is None:
            self._fail("expected a number")
        most = self._count() if self._take(",") else least
        if most is not None and most < least:
            self._fail("the larger count must come second")
        self._expect("}")
        return least, most

    def _count(self) -> int | None:
        self._skip_space()
        digits = self._match(_NUMBER)
        if digits and (len(digits[0]) > 20 or int(digits[0]) > MOST_REPEATS):
            self._fail(f"a count may be at most {MOST_REPEATS}")
        self._skip_space()
        return int(digits[0]) if digits else None

    def _check_depth(self, depth: int) -> None:
        if depth > DEEPEST:
            self._fail(f"a rule may nest at most {DEEPEST} levels deep")

    def _skip_space(self) -> None:
        self._match(_SPACE_AND_LINES if self._open_groups else _SPACE)

    def _peek(self) -> str:
        return self._text[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        if found := self._text.startswith(mark, self._at):
            self._at += len(mark)
        return found

    def _expect(self, mark: str) -> None:
        if not self._take(mark):
            self._fail(f"expected `{mark}`")

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _fail(self, problem: str) -> NoReturn:
        line, column = self._text.count("\n", 0, self._at) + 1, self._at - self._text.rfind("\n", 0, self._at)
        raise RequestError(f"the grammar is not valid at line {line}, column {column}: {problem}")


def _characters(ranges: list[tuple[int, int]], negated: bool) -> Node:
    kept: list[tuple[int, int]] = []
    uncovered = 0
    for low, high in sorted(each for each in ranges if each[0] <= each[1]):
        kept.append((uncovered, low - 1) if negated else (max(low, uncovered), high))
        uncovered = max(uncovered, high + 1)
    if negated:
        kept.append((uncovered, _LAST_CODE))
    clipped = [(max(low, first), min(high, last)) for low, high in kept for first, last in _SCALARS]
    real = [(low, high) for low, high in clipped if low <= high]
    return Characters(real) if real else NOTHING
