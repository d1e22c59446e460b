"""Reads and enforces arguments that each have their own tags, such as <parameter=a>1</parameter>.

Strings have no quotes or escapes. Other values are JSON, or as Python prints them.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llmsrv.chat.calls.arguments.bare_values import BareValue, may_be_mistyped, member_shapes, shapes_within
from llmsrv.chat.calls.arguments.base import Arguments
from llmsrv.chat.calls.arguments.python import PYTHON, PythonRules
from llmsrv.chat.calls.arguments.rules import PYTHON_WORDS, JsonRules
from llmsrv.chat.calls.lark import ANY_WORD, TEXT, Lark, UnenforceableError, either, literal
from llmsrv.chat.calls.phrases import ANY
from llmsrv.chat.calls.reader import Emit, MalformedError, Reader, Reading
from llmsrv.chat.calls.shapes import CONTAINERS, members_of, refuse_beyond_reach, shapes_of, string_limits
from llmsrv.chat.calls.values import JSON, quoted, read_value
from llmsrv.chat.conversation import Schema

CDATA, _CDATA_END = "<![CDATA[", "]]>"


@dataclass(frozen=True)
class Tagged(Arguments):
    key_opener: str
    value_opener: str  # all that lies between a key and its value; ANY in it stands for the value's type
    value_closer: str
    padding: tuple[str, str] = ("", "")  # the white space before and after a value
    string_type: str = ""  # how `value_opener` says that the value is a string
    has_python_values: bool = False
    has_cdata: bool = False

    @property
    def texts(self) -> tuple[str, ...]:
        return self.key_opener, self.value_opener, self.value_closer

    @cached_property
    def key_character(self) -> str:
        return rf"[^<>\n\u{ord(self.value_opener[0]):04x}]"

    def read(self, reader: Reader, schema: Schema, emit: Emit, closer: str) -> Reading[None]:
        shapes, key = shapes_within([schema], schema), re.compile(f"{self.key_character}*")
        emit("{")
        comma = ""
        yield from reader.space()
        while not (yield from reader.sees(closer)):
            yield from reader.phrase(self.key_opener)
            name = yield from reader.collect(key)
            said_type = yield from reader.phrase(self.value_opener)
            types = {shape["type"] for shape in member_shapes(name, shapes, schema)}
            if said_type and "string" in types:
                types = {"string"} if said_type == self.string_type else types - {"string"} or types
            emit(f"{comma}{quoted(name)}:")
            yield from self._read_value(reader, types, emit)
            yield from reader.space()
            comma = ","
        emit("}")

    def _read_value(self, reader: Reader, types: set[str], emit: Emit) -> Reading[None]:
        notation = PYTHON if self.has_python_values else JSON
        yield from reader.skip(self.padding[0])
        if self.has_cdata and (yield from reader.skip(CDATA)):
            value = BareValue({"string"}, emit, may_stream=True)
            yield from reader.until(_CDATA_END + self.value_closer, value.add)
            yield from reader.expect(_CDATA_END + self.value_closer)
            value.close()
            return
        may_be_container = (yield from reader.peek()) in ("{", "[") and bool(types & CONTAINERS)
        if may_be_container and "string" not in types:
            yield from read_value(reader, emit, notation)
            yield from reader.expect(self.value_closer)
            return
        may_stream = "string" in types and not may_be_container
        value = BareValue(types, emit, may_stream=may_stream, padding=self.padding[1], notation=notation)
        yield from reader.until(self.value_closer, value.add)
        if not (yield from reader.skip(self.value_closer)):
            raise MalformedError
        value.close()

    def may_misread(self, schema: Schema) -> bool:
        shapes = shapes_of(schema, schema)
        if len(shapes) != 1:
            return True
        members, others = members_of(shapes[0], schema)
        return any(may_be_mistyped(shapes_of(part, schema)) for part in (others, *(each.schema for each in members)))

    def grammar(self, lark: Lark, schema: Schema) -> str:
        rules = _Rules(lark, schema, self)
        return lark.choice(map(rules.parameters, shapes_of(schema, schema)))


class _Rules:
    """Writes the grammar of one tool's parameters."""

    def __init__(self, lark: Lark, root: Schema, tags: Tagged) -> None:
        self._lark, self._root, self._tags = lark, root, tags
        self._values = (PythonRules if tags.has_python_values else JsonRules)(lark, root)

    def parameters(self, shape: Schema) -> str:
        lark, character = self._lark, self._tags.key_character
        refuse_beyond_reach(shape)
        members, others = members_of(shape, self._root)
        if "const" in shape or not all(re.fullmatch(f"{character}+", member.name) for member in members):
            raise UnenforceableError("this model's syntax cannot write these parameters")
        opener = lark.rule(lark.phrase(self._tags.key_opener))
        named = [(f"{opener} {literal(name)} {self._value(schema)}", required) for name, schema, required in members]
        unnamed = []
        if shapes_of(others, self._root):
            key = lark.excluding(f"/{character}+/", shape.get("properties", {}).keys() | shape.get("required", []))
            unnamed.append(f"{opener} {key} {self._value(others)}")
        return lark.any_order(named, unnamed, "")

    def _value(self, schema: Any) -> str:
        """Writes the grammar of all that follows a key."""
        lark, tags = self._lark, self._tags
        shapes = shapes_of(schema, self._root)
        strings = [shape for shape in shapes if shape["type"] == "string"]
        others = [shape for shape in shapes if shape["type"] != "string"]
        choices = []
        if any("const" not in shape and not string_limits(shape) for shape in strings):
            choices.append(f"{self._opener(literal(tags.string_type))} {self._any_string()}")
            others = others if tags.string_type else []  # any text at all is such a string
        elif strings:
            texts = lark.terminal(" | ".join(map(self._limited_string, strings)))
            choices.append(f"{self._opener(literal(tags.string_type))} {self._string(texts)}")
        if others:
            other_type = lark.excluding(ANY_WORD, [tags.string_type]) if tags.string_type else ""
            choices.append(f"{self._opener(other_type)} {either(map(self._other, others))}")
        return lark.choice(choices)

    def _opener(self, said_type: str) -> str:
        before, has_type, after = self._tags.value_opener.partition(ANY)
        middle = f"{said_type} {self._lark.phrase(after)}" if has_type else ""
        padding = literal(self._tags.padding[0]) if self._tags.padding[0] else ""
        return self._lark.rule(f"{self._lark.phrase(before)} {middle} {padding}")

    def _any_string(self) -> str:
        lark, closer = self._lark, self._tags.value_closer
        if not self._tags.has_cdata:
            return lark.through(closer)
        plain = lark.text_without(closer, [f"~({literal(CDATA)} {TEXT})"])
        wrapped = f"{literal(CDATA)} {lark.text_without(_CDATA_END + closer, [])} {literal(_CDATA_END)}"
        return either([lark.ended(plain, closer), lark.ended(wrapped, closer)])

    def _limited_string(self, shape: Schema) -> str:
        if "const" not in shape:
            return self._lark.text_without(self._tags.value_closer, string_limits(shape))
        refuse_beyond_reach(shape)
        return literal(shape["const"])

    def _string(self, texts: str) -> str:
        if self._tags.has_cdata:
            plain = self._lark.terminal(f"{texts} & ~({literal(CDATA)} {TEXT})")
            texts = either([plain, f"{literal(CDATA)} {texts} {literal(_CDATA_END)}"])
        return self._lark.ended(texts, self._tags.padding[1] + self._tags.value_closer)

    def _other(self, shape: Schema) -> str:
        closer = self._tags.padding[1] + self._tags.value_closer
        if shape["type"] in PYTHON_WORDS and "const" not in shape:
            return self._lark.ended(PYTHON_WORDS[shape["type"]], closer)
        return f"{self._values.shape(shape)} {self._lark.marker(closer)}"
