"""Gemma 4: <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>

Keys are bare and sorted. Strings lie between two marks and have no escapes.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from llmsrv.chat import history
from llmsrv.chat.conversation import Message, Schema
from llmsrv.chat.lark import Lark, either, literal, try_out
from llmsrv.chat.reader import Emit, MalformedError, Reader, Reading
from llmsrv.chat.reply import Reply
from llmsrv.chat.shapes import members_of, refuse_beyond_reach, shapes_of, string_limits
from llmsrv.chat.syntaxes.base import Syntax, Thoughts
from llmsrv.chat.values import Notation, quoted, read_object

_CLOSER = "<tool_call|>"
_QUOTE = '<|"|>'
_NAME = re.compile(r"[^\s<{]*")
_BARE_KEY = re.compile(r"[^:{}<\n]*")
_WORDS = {"boolean": '"true" | "false"', "null": '"null" | "None"'}


class Gemma4(Syntax):
    name = "gemma4"
    signature = r"<\|tool_call>call:probe\{"
    opener = "<|tool_call>"
    markers = (_CLOSER, _QUOTE)
    thoughts = Thoughts("<|channel>", "<channel|>", label="thought")

    def adapt(self, messages: list[Message]) -> list[Message]:
        # The template would put such text after the results, and end the model's turn there.
        return history.with_preambles_as_reasoning(messages)

    def read_calls(self, reader: Reader, reply: Reply) -> Reading[None]:
        yield from reader.expect("call:")
        reply.name_call((yield from reader.collect(_NAME)))
        yield from read_object(reader, reply.arguments, Notation(_QUOTE, _read_string, _read_key))
        reply.end_call(reader)
        yield from reader.skip_closer(_CLOSER)

    def calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        call = either(f"{literal(f'call:{name}')} {rule}" for name, rule in arguments.items())
        return f"{call} {lark.marker(_CLOSER)}"

    def check_arguments(self, schema: Schema) -> None:
        super().check_arguments(schema)
        try_out(lambda trial: self.arguments(trial, schema))

    def arguments(self, lark: Lark, schema: Schema) -> str:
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


class _Rules:
    """The grammar of one tool's arguments."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._root = lark, root
        self._quote = lark.marker(_QUOTE)
        self._names: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = name = self._lark.reserve()
            self._lark.define(name, self._lark.choice(map(self._shape, shapes_of(schema, self._root))))
        return self._names[key]

    def _shape(self, shape: Schema) -> str:
        refuse_beyond_reach(shape)
        if "const" in shape:
            return self._constant(shape["const"])
        match shape["type"]:
            case "string":
                return f"{self._quote} {self._lark.text_without(_QUOTE, string_limits(shape), then_marker=True)}"
            case "array":
                return self._array(shape)
            case "object":
                return self._object(shape)
            case "number" | "integer":
                return self._lark.json({key: value for key, value in shape.items() if not isinstance(value, dict)})
        return _WORDS[shape["type"]]

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._quote} {literal(value)} {self._quote}"
        if isinstance(value, list):
            return " ".join(['"["', ' "," '.join(map(self._constant, value)), '"]"'])
        if isinstance(value, dict):
            members = (f"{self._key(name)} {self._constant(value[name])}" for name in sorted(value, key=str.lower))
            return " ".join(['"{"', ' "," '.join(members), '"}"'])
        return f"({_WORDS['null']})" if value is None else literal(json.dumps(value))

    def _key(self, name: str) -> str:
        bare = name and name == name.strip() and _BARE_KEY.fullmatch(name)
        return literal(f"{name}:") if bare else f'{self._constant(name)} ":"'

    def _array(self, shape: Schema) -> str:
        least, most, items = shape.get("minItems", 0), shape.get("maxItems"), shape.get("items", True)
        if most == 0 or items is False:
            return '"[" "]"'
        item = self.value(items)
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, shape: Schema) -> str:
        members, others = members_of(shape)
        # From the last member back: what may come while nothing is written yet, and what may come after a member.
        first = later = '""'
        if others is not False:
            named = shape.get("properties", {}).keys() | shape.get("required", [])
            key = self._lark.terminal(self._lark.excluding(r"/[^\s:,{}<]+/", named) + ' ":"')
            other = f"{key} {self.value(others)}"
            later = self._lark.rule(f'("," {other})*')
            first = f"({other} {later})?"
        for name, schema, required in sorted(members, key=lambda member: member.name.lower())[::-1]:
            member = f"{self._key(name)} {self.value(schema)}"
            first = self._lark.rule(f"{member} {later}" if required else f"{member} {later} | {first}")
            later = self._lark.rule(f'("," {member}){"" if required else "?"} {later}')
        return f'"{{" {first} "}}"'
