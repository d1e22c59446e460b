"""Reads and enforces MiniMax M3's arguments, in which each member and item, at any depth, has a tag of its own name.

Every tag follows a prefix, here #: #<a>1#</a>#<b>#<item>text#</item>#</b>#
"""

import re
from dataclasses import dataclass
from typing import Any

from llmsrv.chat.calls.arguments.bare_values import BareValue, may_be_mistyped, member_shapes, shapes_within
from llmsrv.chat.calls.arguments.base import Arguments
from llmsrv.chat.calls.arguments.rules import JsonRules
from llmsrv.chat.calls.lark import Lark, UnenforceableError, literal
from llmsrv.chat.calls.reader import Emit, MalformedError, Reader, Reading
from llmsrv.chat.calls.shapes import closed, string_limits
from llmsrv.chat.calls.values import DEEPEST, quoted
from llmsrv.chat.conversation import Schema
from llmsrv.grammar.schema.walk import nodes_of

_NAME = re.compile(r"[^<>/\n]*")
_OTHER_NAME = r"/[^<>\/\n]+/"
_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


@dataclass(frozen=True)
class NestedTags(Arguments):
    prefix: str

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.prefix,)

    def read(self, reader: Reader, schema: Schema, emit: Emit, closer: str) -> Reading[None]:
        yield from reader.expect(self.prefix)
        yield from self._read_container(reader, shapes_within([schema], schema), schema, emit, is_list=False, depth=0)

    def _read_container(
        self, reader: Reader, shapes: list[Schema], root: Schema, emit: Emit, *, is_list: bool, depth: int
    ) -> Reading[None]:
        if depth > DEEPEST:
            raise MalformedError
        emit("[" if is_list else "{")
        count = 0
        while not (yield from reader.sees("</")):
            yield from reader.expect("<")
            name = yield from reader.collect(_NAME)
            yield from reader.expect(">")
            emit(("," if count else "") + ("" if is_list else f"{quoted(name)}:"))
            inner = _item_shapes(count, shapes, root) if is_list else member_shapes(name, shapes, root)
            yield from self._read_value(reader, inner, root, emit, depth)
            yield from reader.expect("</")
            yield from reader.collect(_NAME)
            yield from reader.expect(">")
            yield from reader.expect(self.prefix)
            count += 1
        emit("]" if is_list else "}")

    def _read_value(self, reader: Reader, shapes: list[Schema], root: Schema, emit: Emit, depth: int) -> Reading[None]:
        """Reads a value and the prefix of its closing tag."""
        types = {shape["type"] for shape in shapes}
        if not (yield from reader.skip(self.prefix)):
            value = BareValue(types, emit, may_stream="string" in types)
            yield from reader.until(self.prefix, value.add)
            yield from reader.expect(self.prefix)
            value.close()
        elif (yield from reader.sees("</")):
            emit(next((text for kind, text in _EMPTY.items() if kind in types), '""'))
        else:
            is_list = "array" in types and (yield from reader.sees("<item>"))
            yield from self._read_container(reader, shapes, root, emit, is_list=is_list, depth=depth + 1)

    def may_misread(self, schema: Schema) -> bool:
        """Tells whether some value has a choice of types that its text may not settle."""
        for node in nodes_of(schema):
            shapes = shapes_within([node], schema)
            kinds = {shape["type"] for shape in shapes}
            if may_be_mistyped(shapes) or {"array", "object"} <= kinds or (len(shapes) > 1 and "object" in kinds):
                return True
        return False

    def grammar(self, lark: Lark, schema: Schema) -> str:
        root = closed(schema)
        return _Rules(lark, root, self.prefix).value(root)


def _item_shapes(place: int, shapes: list[Schema], root: Schema) -> list[Schema]:
    lists = [shape for shape in shapes if shape["type"] == "array"]
    parts = [[*shape.get("prefixItems", [])[place:], shape.get("items", True)][0] for shape in lists]
    return shapes_within(parts, root)


class _Rules(JsonRules):
    """Writes each value with the prefix of its closing tag."""

    comma = ""
    has_json_scalars = False

    def __init__(self, lark: Lark, root: Schema, prefix: str) -> None:
        super().__init__(lark, root)
        self._prefix_text, self._prefix = prefix, lark.marker(prefix)

    def scalar(self, shape: Schema) -> str:
        return f"{super().scalar(shape)}{'?' if shape['type'] == 'null' else ''} {self._prefix}"

    def string(self, shape: Schema) -> str:
        return self.lark.ended(self.lark.text_without(self._prefix_text, string_limits(shape)), self._prefix_text)

    def text(self, text: str) -> str:
        return self.lark.ended(literal(text), self._prefix_text)

    def array(self, shape: Schema) -> str:
        return f"{self._prefix} {self.items(shape)}"

    def item(self, schema: Any) -> str:
        return self.member("item", self.value(schema))

    def object(self, shape: Schema) -> str:
        return f"{self._prefix} {self.members(shape)}"

    def member(self, name: str, value: str) -> str:
        if not name or not _NAME.fullmatch(name):
            raise UnenforceableError("this model's syntax cannot write these parameters")
        return f"{literal(f'<{name}>')} {value} {literal(f'</{name}>')} {self._prefix}"

    def other_member(self, limits: list[str], named: set[str], value: str) -> str:
        name = self.lark.excluding(" & ".join([_OTHER_NAME, *limits]), named)
        opener, closer = (self.lark.terminal(f'"{start}" {name} ">"') for start in ("<", "</"))
        return f"{opener} {value} {closer} {self._prefix}"
