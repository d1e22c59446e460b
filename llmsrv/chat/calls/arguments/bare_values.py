"""Gives a type to values that are written without quotes, where only the tool's schema tells "1" from 1."""

import json
from typing import Any

from llmsrv.chat.calls.lark import UnenforceableError
from llmsrv.chat.calls.reader import Emit, MalformedError, Reader
from llmsrv.chat.calls.shapes import fits, shapes_of
from llmsrv.chat.calls.values import JSON, Notation, as_scalar, quoted, read_value
from llmsrv.chat.conversation import Schema
from llmsrv.grammar.schema.plain_form import TYPES

_LONGEST_SCALAR = 64


def shapes_within(parts: list[Any], root: Schema) -> list[Schema]:
    """Lists the shapes that any of these parts of a schema allows, or all if that cannot be worked out."""
    try:
        shapes = [shape for part in parts for shape in shapes_of(part, root)]
    except UnenforceableError:
        shapes = []
    return shapes or [{"type": kind} for kind in TYPES]


def member_shapes(name: str, shapes: list[Schema], root: Schema) -> list[Schema]:
    parts = [shape.get("properties", {}).get(name, shape.get("additionalProperties", False)) for shape in shapes]
    return shapes_within(parts, root)


def may_be_mistyped(shapes: list[Schema]) -> bool:
    """Tells whether a string may stand beside a limited number or list, which it could be misread as."""
    is_limited = any(shape["type"] != "string" and len(shape) > 1 for shape in shapes)
    return is_limited and any(shape["type"] == "string" for shape in shapes)


class BareValue:
    """Holds a value's text until it can only be a string, or has ended."""

    def __init__(
        self, types: set[str], emit: Emit, *, may_stream: bool, padding: str = "", notation: Notation = JSON
    ) -> None:
        self._types, self._emit, self._may_stream, self._notation = types, emit, may_stream, notation
        self._held: list[str] | None = []
        self._length = 0
        self._padding = padding  # at the end, it belongs to the closing tag
        self._last = ""

    def add(self, text: str) -> None:
        text = self._last + text
        cut = max(len(text) - len(self._padding), 0)
        while not self._padding.startswith(text[cut:]):
            cut += 1
        self._last = text[cut:]
        self._pass_on(text[:cut])

    def close(self) -> None:
        if self._last != self._padding:
            self._pass_on(self._last)
        self._emit('"' if self._held is None else self._typed("".join(self._held)))

    def _pass_on(self, text: str) -> None:
        if self._held is None:
            self._emit(quoted(text)[1:-1])
            return
        self._held.append(text)
        self._length += len(text)
        if self._may_stream and self._length > _LONGEST_SCALAR:
            self._emit(quoted("".join(self._held))[:-1])
            self._held = None

    def _typed(self, text: str) -> str:
        """Turns a value's text into JSON. One that fits none of its types stays a string, for the tool to judge."""
        if self._types == {"string"}:
            return quoted(text)
        try:
            written = as_scalar(text.strip()) or _as_json(text, self._notation)
            value = json.loads(written)
            if not isinstance(value, str) and (fits(value, self._types) or "string" not in self._types):
                return written
        except (MalformedError, ValueError):
            pass
        return quoted(text)


def _as_json(text: str, notation: Notation) -> str:
    reader, pieces = Reader(), list[str]()
    reader.push(text)
    reader.ended = True
    next(read_value(reader, pieces.append, notation), None)
    if reader.take(len(text)).strip():
        raise MalformedError
    return "".join(pieces)
