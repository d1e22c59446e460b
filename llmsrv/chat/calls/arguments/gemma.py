"""Reads and enforces Gemma 4's arguments: {a:1,b:<|"|>text<|"|>}

Keys are bare. Strings lie between two quote markers and have no escapes.
"""

import re
from typing import ClassVar

from llmsrv.chat.calls.arguments.base import Arguments
from llmsrv.chat.calls.arguments.rules import JsonRules
from llmsrv.chat.calls.lark import Lark, literal
from llmsrv.chat.calls.reader import Emit, MalformedError, Reader, Reading
from llmsrv.chat.calls.shapes import string_limits
from llmsrv.chat.calls.values import Notation, quoted, read_object
from llmsrv.chat.conversation import Schema

_QUOTE = '<|"|>'
_BARE_KEY = re.compile(r"[^:{}<\n]*")
_KEY = r"/[^\s:,{}<]+/"


class GemmaObject(Arguments):
    @property
    def texts(self) -> tuple[str, ...]:
        return (_QUOTE,)

    def read(self, reader: Reader, schema: Schema, emit: Emit, closer: str) -> Reading[None]:
        return read_object(reader, emit, Notation((_QUOTE,), _read_string, _read_key))

    def grammar(self, lark: Lark, schema: Schema) -> str:
        return _Rules(lark, schema).value(schema)


def _read_string(reader: Reader, emit: Emit) -> Reading[None]:
    yield from reader.expect(_QUOTE)
    emit('"')
    yield from reader.until(_QUOTE, lambda text: emit(quoted(text)[1:-1]))
    yield from reader.expect(_QUOTE)
    emit('"')


def _read_key(reader: Reader, emit: Emit) -> Reading[None]:
    yield from reader.space()
    if (yield from reader.sees(_QUOTE)):
        yield from _read_string(reader, emit)
    elif key := (yield from reader.collect(_BARE_KEY)).strip():
        emit(quoted(key))
    else:
        raise MalformedError


class _Rules(JsonRules):
    words: ClassVar[dict[str, str]] = {"boolean": '("true" | "false")', "null": '("null" | "None")'}
    comma = '","'
    has_json_scalars = False

    def string(self, shape: Schema) -> str:
        text = self.lark.text_without(_QUOTE, string_limits(shape))
        return f"{self.lark.marker(_QUOTE)} {self.lark.ended(text, _QUOTE)}"

    def text(self, text: str) -> str:
        return f"{self.lark.marker(_QUOTE)} {self.lark.ended(literal(text), _QUOTE)}"

    def member(self, name: str, value: str) -> str:
        is_bare = name and name == name.strip() and _BARE_KEY.fullmatch(name)
        return f"{literal(f'{name}:')} {value}" if is_bare else f'{self.text(name)} ":" {value}'

    def other_member(self, limits: list[str], named: set[str], value: str) -> str:
        key = self.lark.excluding(" & ".join([_KEY, *limits]), named)
        return self.lark.terminal(f'{key} ":"') + f" {value}"
