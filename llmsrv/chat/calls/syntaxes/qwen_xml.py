"""Reads and enforces Qwen3-Coder's and Qwen3.5's calls: <tool_call><function=f><parameter=a>1</parameter>...

Each tag and value has its own line. Strings have no quotes, so only the tool's schema tells "1" from 1.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from llmsrv.chat.calls.lark import SPACE, Lark, UnenforceableError, either, literal, problem_with
from llmsrv.chat.calls.reader import Emit, MalformedError, Reader, Reading
from llmsrv.chat.calls.reply import Reply
from llmsrv.chat.calls.shapes import fits, members_of, refuse_beyond_reach, shapes_of, standalone, string_limits
from llmsrv.chat.calls.syntaxes.base import Syntax
from llmsrv.chat.calls.values import as_scalar, quoted, read_value
from llmsrv.chat.conversation import Schema
from llmsrv.grammar.schema.plain_form import TYPES
from llmsrv.grammar.trials import Trials

_CLOSER = "</tool_call>"
_VALUE_END = "</parameter>"
_NAME = re.compile(r"[^<>\n]*")
_LONGEST_SCALAR = 64
_CONTAINERS = frozenset({"array", "object"})
_WORDS = {"boolean": '("true" | "false" | "True" | "False")', "null": '("null" | "None")'}


class QwenXml(Syntax):
    name = "qwen-xml"
    signature = r"<tool_call>\s*<function=probe>"
    opener = "<tool_call>"
    markers = (_CLOSER,)

    def read_calls(self, reader: Reader, reply: Reply) -> Reading[None]:
        schema = reply.name_call((yield from _read_tag(reader, "<function=")))
        reply.arguments("{")
        comma = ""
        yield from reader.space()
        while not (yield from reader.skip("</function>")):
            name = yield from _read_tag(reader, "<parameter=")
            reply.arguments(f"{comma}{quoted(name)}:")
            yield from _read_parameter(reader, _types_of(name, schema), reply.arguments)
            yield from reader.space()
            comma = ","
        reply.arguments("}")
        reply.end_call(reader)
        yield from reader.skip_closer(_CLOSER)

    def calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        call = either(literal(f"<function={name}>\n") + f" {rule}" for name, rule in arguments.items())
        return f'{SPACE} {call} "</function>" {SPACE} {lark.marker(_CLOSER)}'

    def problem_with(self, schema: Schema, trials: Trials) -> str:
        return super().problem_with(schema, trials) or problem_with(lambda lark: self.arguments(lark, schema), trials)

    def may_misread(self, schema: Schema) -> bool:
        """Tells whether a string may stand beside a limited number or list, which it could be misread as."""
        shapes = shapes_of(schema, schema)
        if len(shapes) != 1:
            return True
        members, others = members_of(shapes[0], schema)
        for part in (others, *(member.schema for member in members)):
            options = shapes_of(part, schema)
            limited = any(option["type"] != "string" and len(option) > 1 for option in options)
            if limited and any(option["type"] == "string" for option in options):
                return True
        return False

    def arguments(self, lark: Lark, schema: Schema) -> str:
        return lark.choice(_parameters(lark, shape, schema) for shape in shapes_of(schema, schema))


def _read_tag(reader: Reader, start: str) -> Reading[str]:
    yield from reader.expect(start)
    name = yield from reader.collect(_NAME)
    yield from reader.expect(">")
    return name


def _types_of(name: str, schema: Schema) -> set[str]:
    try:
        parts = [
            shape.get("properties", {}).get(name, shape.get("additionalProperties", False))
            for shape in shapes_of(schema, schema)
        ]
        return {shape["type"] for part in parts for shape in shapes_of(part, schema)} or set(TYPES)
    except (UnenforceableError, AttributeError):
        return set(TYPES)


def _read_parameter(reader: Reader, types: set[str], emit: Emit) -> Reading[None]:
    yield from reader.skip("\n")
    first = yield from reader.peek()
    if first in ("{", "[") and types & _CONTAINERS and "string" not in types:
        yield from read_value(reader, emit)
        yield from reader.expect(_VALUE_END)
        return
    value = _BareValue(types, emit, may_stream="string" in types and not (first in "{[" and types & _CONTAINERS))
    yield from reader.until(_VALUE_END, value.add)
    if not (yield from reader.skip(_VALUE_END)):
        raise MalformedError
    value.close()


class _BareValue:
    """Holds a value's text until it can only be a string, or has ended."""

    def __init__(self, types: set[str], emit: Emit, *, may_stream: bool) -> None:
        self._types, self._emit, self._may_stream = types, emit, may_stream
        self._held: list[str] | None = []
        self._length = 0
        self._line_break = ""  # the last one belongs to the closing tag

    def add(self, text: str) -> None:
        text = self._line_break + text
        text, self._line_break = (text[:-1], "\n") if text.endswith("\n") else (text, "")
        if self._held is None:
            self._emit(quoted(text)[1:-1])
            return
        self._held.append(text)
        self._length += len(text)
        if self._may_stream and self._length > _LONGEST_SCALAR:
            self._emit(quoted("".join(self._held))[:-1])
            self._held = None

    def close(self) -> None:
        self._emit('"' if self._held is None else _typed("".join(self._held), self._types))


def _typed(text: str, types: set[str]) -> str:
    """Turns a value's text into JSON. One that fits none of its types stays a string, for the tool to judge."""
    scalar = as_scalar(text.strip())
    try:
        value = json.loads(scalar or text)
        if not isinstance(value, str) and (fits(value, types) or "string" not in types):
            return (
                scalar
                or json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode().decode()
            )
    except (ValueError, RecursionError):
        pass
    return quoted(text)


def _parameters(lark: Lark, shape: Schema, root: Schema) -> str:
    refuse_beyond_reach(shape)
    members, others = members_of(shape, root)
    if "const" in shape or not all(_NAME.fullmatch(member.name) for member in members):
        raise UnenforceableError("this model's syntax cannot write these parameters")
    parts = ['""']
    for member in members:
        tag = literal(f"<parameter={member.name}>\n")
        parts.append(f'({tag} {_value(lark, member.schema, root)} "\\n"){"" if member.required else "?"}')
    if others is not False:
        name = lark.excluding(r"/[^<>\n]+/", shape.get("properties", {}).keys() | shape.get("required", []))
        tag = lark.terminal(f'"<parameter=" {name} ">\\n"')
        parts.append(f'({tag} {_value(lark, others, root)} "\\n")*')
    return " ".join(parts)


def _value(lark: Lark, schema: Any, root: Schema) -> str:
    """Writes the grammar of a parameter's value and its closing tag."""
    shapes = shapes_of(schema, root)
    if any(shape["type"] == "string" and "const" not in shape and not string_limits(shape) for shape in shapes):
        return lark.through(_VALUE_END)  # any text at all is such a string
    end = literal(f"\n{_VALUE_END}")
    choices = []
    for shape in shapes:
        if shape["type"] == "string" and "const" in shape:
            refuse_beyond_reach(shape)
            choices.append(literal(f"{shape['const']}\n{_VALUE_END}"))
        elif shape["type"] == "string":
            choices.append(lark.terminal(f"{lark.text_without(_VALUE_END, string_limits(shape))} {end}"))
        elif shape["type"] in _WORDS and "const" not in shape:
            choices.append(lark.terminal(f"{_WORDS[shape['type']]} {end}"))
        else:
            choices.append(f"{lark.json(standalone(shape, root))} {end}")
    return lark.choice(choices)
