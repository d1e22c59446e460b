"""Reads JSON, or a notation that differs from it in its strings, and emits compact JSON piece by piece."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from llmsrv.chat.calls.reader import Emit, MalformedError, Reader, Reading

# Chat templates print these as Python does, so models learn to.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

DEEPEST = 100
_PLAIN = re.compile(r'[^"\\]*')
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_UNICODE_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}")


class Notation(NamedTuple):
    quotes: tuple[str, ...]
    read_string: Callable[[Reader, Emit], Reading[None]]
    read_key: Callable[[Reader, Emit], Reading[None]]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _read_json_string(reader: Reader, emit: Emit) -> Reading[None]:
    yield from reader.expect('"')
    emit('"')
    while True:
        # Quoting escapes the raw line breaks that models leave in strings.
        yield from reader.stream(_PLAIN, lambda text: emit(quoted(text)[1:-1]))
        if (yield from reader.skip('"')):
            emit('"')
            return
        escape = yield from reader.peek(2)
        if len(escape) == 2 and escape[1] in '"\\/bfnrt':
            emit(reader.take(2))
        elif _UNICODE_ESCAPE.fullmatch((yield from reader.peek(6))):
            emit(reader.take(6))
        else:
            raise MalformedError


JSON = Notation(('"',), _read_json_string, _read_json_string)


def read_value(reader: Reader, emit: Emit, notation: Notation = JSON, depth: int = 0) -> Reading[None]:
    yield from reader.space()
    first = yield from reader.peek()
    if first in ("{", "[") and depth < DEEPEST:
        closer = "}" if first == "{" else "]"
        emit(reader.take(1))
        yield from reader.space()
        more = not (yield from reader.sees(closer))
        while more:
            if first == "{":
                yield from notation.read_key(reader, emit)
                yield from reader.expect(":")
                emit(":")
            yield from read_value(reader, emit, notation, depth + 1)
            yield from reader.space()
            if more := (yield from reader.skip(",")):
                emit(",")
        yield from reader.expect(closer)
        emit(closer)
    elif (yield from reader.which(notation.quotes)):
        yield from notation.read_string(reader, emit)
    elif scalar := as_scalar((yield from reader.collect(_WORD))):
        emit(scalar)
    else:
        raise MalformedError


def as_scalar(word: str) -> str | None:
    """Gives the JSON of a number, a truth value or null, or None for any other word."""
    word = _PYTHON_WORDS.get(word, word)
    return word if word in _PYTHON_WORDS.values() or _NUMBER.fullmatch(word) else None


def read_object(reader: Reader, emit: Emit, notation: Notation = JSON) -> Reading[None]:
    yield from reader.space()
    if not (yield from reader.sees("{")):
        raise MalformedError
    yield from read_value(reader, emit, notation)
