"""Reads and enforces Gemma 4's calls: <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>

Keys are bare and sorted. Strings lie between two quote markers and have no escapes.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from llmsrv.chat import history
from llmsrv.chat.calls.lark import Lark, UnenforceableError, either, literal, problem_with
from llmsrv.chat.calls.reader import Emit, MalformedError, Reader, Reading
from llmsrv.chat.calls.reply import Reply
from llmsrv.chat.calls.shapes import members_of, refuse_beyond_reach, shapes_of, string_limits
from llmsrv.chat.calls.syntaxes.base import Syntax, Thoughts
from llmsrv.chat.calls.values import Notation, quoted, read_object
from llmsrv.chat.conversation import Message, Schema
from llmsrv.grammar.trials import Trials

_CLOSER = "<tool_call|>"
_QUOTE = '<|"|>'
_NAME = re.compile(r"[^\s<{]*")
_BARE_KEY = re.compile(r"[^:{}<\n]*")
_KEY = r"/[^\s:,{}<]+/"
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

    def problem_with(self, schema: Schema, trials: Trials) -> str:
        return super().problem_with(schema, trials) or problem_with(lambda lark: self.arguments(lark, schema), trials)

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
    """Writes the grammar of one tool's arguments."""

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
        refuse_beyond_reach(shape, beside={"prefixItems", "patternProperties"})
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
        if isinstance(items, list):
            raise UnenforceableError("this model's syntax takes a tuple only as `prefixItems`")
        first = shape.get("prefixItems", [items])[:most]
        if False in first:
            first, items = first[: first.index(False)], False
        if not first and items is not False and most != 0:
            first = [items]
        rest = ""
        if items is not False and (most is None or most > len(first)):
            counts = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            rest = f'("," {self.value(items)}){{{counts}}}'
        for place, item in reversed(list(enumerate(first))):
            comma = '","' if place else ""
            rest = self._lark.rule(f"({comma} {self.value(item)} {rest}){'' if place < least else '?'}")
        return f'"[" {rest} "]"'

    def _object(self, shape: Schema) -> str:
        members, others = members_of(shape, self._root)
        # From the last member back: what may come while nothing is written yet, and what may come after a member.
        first = later = '""'
        if unlisted := self._unlisted(shape, others):
            other = either(unlisted)
            later = self._lark.rule(f'("," {other})*')
            first = f"({other} {later})?"
        for name, schema, required in sorted(members, key=lambda member: member.name.lower())[::-1]:
            member = f"{self._key(name)} {self.value(schema)}"
            first = self._lark.rule(f"{member} {later}" if required else f"{member} {later} | {first}")
            later = self._lark.rule(f'("," {member}){"" if required else "?"} {later}')
        return f'"{{" {first} "}}"'

    def _unlisted(self, shape: Schema, others: Any) -> list[str]:
        """Returns the ways to write a member that the shape does not name."""
        named = shape.get("properties", {}).keys() | shape.get("required", [])
        patterned = [
            (string_limits({"pattern": key}), part) for key, part in shape.get("patternProperties", {}).items()
        ]
        if patterned and (named or not all(limits for limits, _ in patterned)):
            raise UnenforceableError("this model's syntax cannot apply patternProperties here")
        kinds = [*patterned, ([f"~{limits[0]}" for limits, _ in patterned], others)]
        return [
            self._lark.terminal(self._lark.excluding(" & ".join([_KEY, *limits]), named) + ' ":"')
            + f" {self.value(part)}"
            for limits, part in kinds
            if part is not False
        ]
