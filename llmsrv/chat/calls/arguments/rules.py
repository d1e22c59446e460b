"""Writes the grammar of JSON values whose members may come in any order, which llguidance's %json does not allow.

A subclass spells the same values in another notation.
"""

import json
from typing import Any, ClassVar

from llmsrv.chat.calls.lark import COLON, COMMA, Lark, UnenforceableError, either, literal
from llmsrv.chat.calls.shapes import CONTAINERS, constraints, members_of, refuse_beyond_reach, shapes_of, string_limits
from llmsrv.chat.calls.values import quoted
from llmsrv.chat.conversation import Schema

PYTHON_WORDS = {"boolean": '("true" | "false" | "True" | "False")', "null": '("null" | "None")'}

_PLAIN_KEY = r'/[^"\\\x00-\x1f\x7f]*/'
_ESCAPED_KEY = r'/([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*/'
# %json admits no \u escape for an ordinary character, though models that learned from such JSON write them.
_CODE = r"u([0-9a-cA-CefEF]H{3}|[dD][0-7]H{2}|[dD][89abAB]H{2}\\u[dD][c-fC-F]H{2})".replace("H", "[0-9a-fA-F]")
_STRING = rf'/"([^"\\\x00-\x1f\x7f]|\\["\\\/bfnrt]|\\{_CODE})*"/'
_INDENT = r"(\n {0,40})?"


class JsonRules:
    """Writes the rules for the parts of one tool's schema."""

    words: ClassVar[dict[str, str]] = {"boolean": '("true" | "false")', "null": '"null"'}
    comma: ClassVar[str] = COMMA
    braces: ClassVar[tuple[str, str]] = ('"{"', '"}"')
    brackets: ClassVar[tuple[str, str]] = ('"["', '"]"')
    has_json_scalars: ClassVar[bool] = True

    def __init__(self, lark: Lark, root: Schema) -> None:
        self.lark, self.root = lark, root
        self._own_names: dict[tuple[type, str], str] = {}

    def value(self, schema: Any) -> str:
        schema = schema if schema is False else constraints(schema)
        text = json.dumps(schema)
        # Without a reference, a schema means the same in every tool.
        has_reference = '"$ref"' in text
        names, key = self._own_names if has_reference else self.lark.shared_names, (type(self), text)
        if key in names:
            return names[key]
        shapes = shapes_of(schema, self.root)
        if self.has_json_scalars and shapes and not has_reference and all(map(_needs_no_rules, shapes)):
            names[key] = self.lark.json(schema)
        else:
            names[key] = self.lark.reserve()
            self.lark.define(names[key], self.alternatives(shapes))
        return names[key]

    def alternatives(self, shapes: list[Schema]) -> str:
        if not shapes:
            raise UnenforceableError("no value fits it")
        return " | ".join(map(self.shape, shapes))

    def shape(self, shape: Schema) -> str:
        refuse_beyond_reach(shape, beside={"prefixItems", "patternProperties"})
        kind = shape["type"]
        if "const" in shape and kind in CONTAINERS:
            shape = _spelled_out(shape["const"])
        match kind:
            case "array":
                return self.array(shape)
            case "object":
                return self.object(shape)
            case "string":
                return self.text(shape["const"]) if "const" in shape else self.string(shape)
        return self.scalar(shape)

    def scalar(self, shape: Schema) -> str:
        if "const" in shape and shape["const"] is not None:
            spellings = [json.dumps(shape["const"])]
            if shape["type"] == "boolean" and '"True"' in self.words["boolean"]:
                spellings.append(str(shape["const"]))
            return either(map(literal, spellings))
        return self.words.get(shape["type"]) or self.lark.json(_own_keywords(shape))

    def string(self, shape: Schema) -> str:
        return self.lark.terminal(_STRING) if _is_any_string(shape) else self.lark.json(_own_keywords(shape))

    def text(self, text: str) -> str:
        return literal(quoted(text))

    def member(self, name: str, value: str) -> str:
        return f"{self.text(name)} {COLON} {value}"

    def other_member(self, limits: list[str], named: set[str], value: str) -> str:
        """Writes a member whose name is none of `named`, and matches the expressions in `limits`."""
        return f"{self.other_key(limits, named)} {COLON} {value}"

    def other_key(self, limits: list[str], named: set[str]) -> str:
        pattern = " & ".join([_PLAIN_KEY if limits else _ESCAPED_KEY, *limits])
        inner = self.lark.excluding(pattern, {quoted(name)[1:-1] for name in named})
        return self.lark.terminal(f'"\\"" {inner} "\\""')

    def array(self, shape: Schema) -> str:
        return f"{self.brackets[0]} {self.items(shape)} {self.brackets[1]}"

    def item(self, schema: Any) -> str:
        return self.value(schema)

    def items(self, shape: Schema) -> str:
        least, most, items = shape.get("minItems", 0), shape.get("maxItems"), shape.get("items", True)
        if isinstance(items, list):
            raise UnenforceableError("this model's syntax takes a tuple only as `prefixItems`")
        if not shapes_of(items, self.root):
            items = False
        first = shape.get("prefixItems", [items])[:most]
        if False in first:
            first, items = first[: first.index(False)], False
        if not first and items is not False and most != 0:
            first = [items]
        rest = ""
        if items is not False and (most is None or most > len(first)):
            counts = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            rest = f"({self.comma} {self.item(items)}){{{counts}}}"
        for place, item in reversed(list(enumerate(first))):
            comma = self.comma if place else ""
            rest = self.lark.rule(f"({comma} {self.item(item)} {rest}){'' if place < least else '?'}")
        return rest

    def object(self, shape: Schema) -> str:
        return f"{self.braces[0]} {self.members(shape)} {self.braces[1]}"

    def members(self, shape: Schema) -> str:
        members, others = members_of(shape, self.root)
        written = [(self.member(name, self.value(schema)), required) for name, schema, required in members]
        return self.lark.any_order(written, self._unlisted(shape, others), self.comma)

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
            self.other_member(limits, named, self.value(part)) for limits, part in kinds if shapes_of(part, self.root)
        ]


class IndentedJsonRules(JsonRules):
    comma = r"/,( |\n {0,40})?/"
    braces = (rf"/\{{{_INDENT}/", rf"/{_INDENT}\}}/")
    brackets = (rf"/\[{_INDENT}/", rf"/{_INDENT}\]/")


def _needs_no_rules(shape: Schema) -> bool:
    return shape["type"] not in CONTAINERS and not _is_any_string(shape)


def _is_any_string(shape: Schema) -> bool:
    return shape["type"] == "string" and not shape.keys() & {"const", "format", "pattern", "minLength", "maxLength"}


def _own_keywords(shape: Schema) -> Schema:
    """Leaves out the keywords that hold other schemas, which mean nothing for a string or a number."""
    holders = ("properties", "patternProperties", "additionalProperties", "items", "prefixItems", "required")
    return {key: value for key, value in shape.items() if key not in holders}


def _spelled_out(value: list[Any] | dict[str, Any]) -> Schema:
    """Gives the shape that only this list or object fits."""
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    parts = {name: {"const": part} for name, part in value.items()}
    return {"properties": parts, "required": list(value), "additionalProperties": False}
