"""Reads and enforces arguments as Python writes them: (a=1, b='text', c=[True, None])

Strings and words may also be JSON's. Templates leave a quote within a string unescaped, so a single quote ends its
string only before a comma, a colon or a closing bracket.
"""

import json
import re
from typing import Any

from llmsrv.chat.calls.arguments.base import Arguments
from llmsrv.chat.calls.arguments.rules import PYTHON_WORDS, JsonRules
from llmsrv.chat.calls.lark import Lark, UnenforceableError, either, literal
from llmsrv.chat.calls.reader import Emit, MalformedError, Reader, Reading
from llmsrv.chat.calls.shapes import closed, shapes_of, string_limits
from llmsrv.chat.calls.values import JSON, Notation, quoted, read_value
from llmsrv.chat.conversation import Schema

_PLAIN = re.compile(r"[^'\\]*")
_KEYWORD = re.compile(r"[^\s=,()'\"]*")
_CODE = re.compile(r"\\(x[0-9a-fA-F]{2}|u(?![dD][89a-fA-F])[0-9a-fA-F]{4})")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_AFTER_STRING = ",:)]}"
_SINGLE_QUOTED = r"/'([^'\\]|'*\\(?s:.)|'+[^,:)\]}'\\])*'+/"
_UNESCAPED = r"/[^'\\]*/"


def _read_string(reader: Reader, emit: Emit) -> Reading[None]:
    yield from reader.space()
    if not (yield from reader.skip("'")):
        yield from JSON.read_string(reader, emit)
        return

    def add(text: str) -> None:
        emit(quoted(text)[1:-1])

    emit('"')
    while True:
        yield from reader.stream(_PLAIN, add)
        ahead = yield from reader.peek(2)
        if len(ahead) < 2:
            raise MalformedError
        if ahead[0] == "'" and ahead[1] in _AFTER_STRING:
            reader.take(1)
            emit('"')
            return
        if ahead[0] == "\\" and ahead[1] in _ESCAPES:
            add(_ESCAPES[reader.take(2)[1]])
        elif ahead in ("\\x", "\\u") and (code := _CODE.match((yield from reader.peek(6)))):
            add(chr(int(reader.take(code.end())[2:], 16)))
        else:
            add(reader.take(1))


PYTHON = Notation(('"', "'"), _read_string, _read_string)


class PythonRules(JsonRules):
    words = PYTHON_WORDS
    has_json_scalars = False

    def string(self, shape: Schema) -> str:
        if not (limits := string_limits(shape)):
            return either([super().string(shape), self.lark.terminal(_SINGLE_QUOTED)])
        return either([super().string(shape), self._single_quoted(" & ".join([_UNESCAPED, *limits]))])

    def text(self, text: str) -> str:
        if set(text) & set("'\\"):
            return super().text(text)
        return either([super().text(text), literal(f"'{text}'")])

    def other_key(self, limits: list[str], named: set[str]) -> str:
        single = self._single_quoted(self.lark.excluding(" & ".join([_UNESCAPED, *limits]), named))
        return either([super().other_key(limits, named), single])

    def _single_quoted(self, pattern: str) -> str:
        return self.lark.terminal(f'"\'" ({pattern}) "\'"')


class _KeywordRules(PythonRules):
    """Writes the outermost object, whose members are keyword arguments."""

    braces = ('"("', '")"')

    def __init__(self, lark: Lark, root: Schema) -> None:
        super().__init__(lark, root)
        self._values = PythonRules(lark, root)

    def value(self, schema: Any) -> str:
        return self._values.value(schema)

    def member(self, name: str, value: str) -> str:
        if not name or not _KEYWORD.fullmatch(name):
            raise UnenforceableError("this model's syntax cannot write these parameters")
        return f"{literal(f'{name}=')} {value}"

    def other_member(self, limits: list[str], named: set[str], value: str) -> str:
        key = self.lark.excluding(" & ".join([r"/[^\s=,()'\x22]+/", *limits]), named)
        return self.lark.terminal(f'{key} "="') + f" {value}"


class PythonCall(Arguments):
    def read(self, reader: Reader, schema: Schema, emit: Emit, closer: str) -> Reading[None]:
        yield from reader.expect("(")
        emit("{")
        yield from reader.space()
        more = not (yield from reader.sees(")"))
        while more:
            yield from reader.space()
            if not (name := (yield from reader.collect(_KEYWORD))):
                raise MalformedError
            yield from reader.expect("=")
            emit(f"{quoted(name)}:")
            yield from read_value(reader, emit, PYTHON)
            yield from reader.space()
            if more := (yield from reader.skip(",")):
                emit(",")
        yield from reader.expect(")")
        emit("}")

    def grammar(self, lark: Lark, schema: Schema) -> str:
        root = closed(schema)
        return _KeywordRules(lark, root).alternatives(shapes_of(root, root))

    def written(self, arguments: dict[str, Any]) -> str:
        def spelled(value: Any) -> str:
            return json.dumps(value, ensure_ascii=False) if isinstance(value, str | list | dict) else str(value)

        return f"({', '.join(f'{name}={spelled(value)}' for name, value in arguments.items())})"
