"""Learns what a template shows of a tool's schema, by rendering schemas that differ in one keyword.

Each question is put to the template when a tool first raises it. There are only so many, and no answer depends on a
client's text.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal

from llmsrv.chat.conversation import Schema
from llmsrv.chat.marking import marked
from llmsrv.grammar.schema.plain_form import TYPES

Step = Literal["properties", "items"]
Place = tuple[Step, ...]  # the way from the root to a subschema

SEVERAL, UNTYPED = "several types", "no type"

_DEEPEST = 4
# The texts are long, since some templates leave out a long type.
_FIRST, _SECOND = "@first" * 10, "@second" * 10
_VALUES: dict[str, tuple[Any, ...]] = {
    "string": (_FIRST, _SECOND),
    "number": (0, 7),
    "true": (True,),
    "false": (False,),
    "null": (None,),
    "strings": ([_FIRST], [_FIRST, _SECOND]),
    "numbers": ([0], [0, 7]),
    "nothing": ([],),
}
# These are the keywords that a template may print in its own way, each with the values for which it is asked.
_COMMON = {"description": ("string",), "title": ("string",), "nullable": ("true",), "default": tuple(_VALUES)}
_NUMERIC: dict[str, tuple[str, ...]] = {"enum": ("numbers",), "minimum": ("number",), "maximum": ("number",)}
_KEYWORDS: dict[str, dict[str, tuple[str, ...]]] = {
    "string": {"enum": ("strings",), "examples": ("strings",), "format": ("string",), "pattern": ("string",)}
    | dict.fromkeys(("minLength", "maxLength"), ("number",)),
    "integer": _NUMERIC,
    "number": _NUMERIC,
    "array": dict.fromkeys(("minItems", "maxItems"), ("number",)),
    "object": {"additionalProperties": ("false",)},
}
_PADDINGS: tuple[Schema, ...] = ({}, {"description": ""}, {"description": "", "additionalProperties": {}})
_KEYWORD_NAMES = frozenset({"type", "description", "properties", "required", "nullable", "items", "enum", "name"})

_ROOT_PARTS: Schema = {"description": "@0", "anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"title": "@1"}}}
_AWKWARD_PROPERTIES = {
    "type": {"type": ["string", "null"], "description": None, "pattern": "@2", "x-unknown": "@3"},
    "description": {"type": "object", "properties": {"a": {"type": "array", "items": {"description": "@4"}}}},
    "a": {"type": "integer", "enum": [1], "default": 1, "oneOf": [{"description": "@5"}]},
    "b": {"type": "array", "items": [{"const": "@6"}]},
    "c": {"$ref": "#/$defs/a"},
    "d": True,
}


def kind_of(node: Schema) -> str:
    kinds = node.get("type")
    if isinstance(kinds, list) and len(kinds) > 1 and all(kind in TYPES for kind in kinds):
        return SEVERAL
    return kinds if isinstance(kinds, str) and kinds in TYPES else UNTYPED


class SchemaTraits:
    """Answers what one template shows. `render` gives the prompt for a tool's parameters, or no text if it fails."""

    def __init__(self, render: Callable[[Schema], str]) -> None:
        self._render = render
        self.shows_all = cache(self._shows_all)
        self.padding = cache(self._padding)
        self.shows_type = cache(self._shows_type)
        self.shows_required = cache(self._shows_required)
        self._shows_values = cache(self._try_values)
        self._shows_name = cache(self._try_name)

    def shows(self, place: Place, node: Schema, keyword: str, value: Any) -> bool:
        kind, values = kind_of(node), _class_of(value)
        if values not in (_COMMON | _KEYWORDS.get(kind, {})).get(keyword, ()):
            return False
        beside_enum = "enum" in node and keyword != "enum" and kind in ("string", "integer", "number")
        return self._shows_values(place, kind, keyword, values, beside_enum)

    def shows_within(self, place: Place, step: Step) -> bool:
        return len(place) < _DEEPEST and self.shows_type((*place, step), "string")

    def shown_name(self, place: Place, name: str) -> str | None:
        """Gives a property's name in a form that the template prints, since some take it for a keyword."""
        if name not in _KEYWORD_NAMES:
            return name
        # An empty marker makes the name unlike the keyword, and leaves no trace in the prompt.
        return next((form for form in (name, name + marked("")) if self._shows_name(place, form)), None)

    def _shows_all(self, has_properties: bool) -> bool:
        """Tells whether the template prints a schema whole, whatever is in it."""
        schema = _ROOT_PARTS | {"type": "object", "properties": _AWKWARD_PROPERTIES} if has_properties else _ROOT_PARTS
        prompt = self._render(schema)
        return all(f"@{number}" in prompt for number in range(7) if f"@{number}" in str(schema))

    def _padding(self, place: Place, kind: str) -> Schema | None:
        """Gives the keywords without which the template fails on this kind of value, or None if it always does."""
        return next((each for each in _PADDINGS if self._render(self._placed(place, _bare(kind) | each))), None)

    def _shows_type(self, place: Place, kind: str) -> bool:
        prompt = self._prompt(place, kind, {})
        others = [self._prompt(place, other, {}) for other in {"string", "boolean", UNTYPED} - {kind}]
        if kind == SEVERAL:
            others.append(self._prompt(place, kind, {"type": ["string", "array"]}))
        if kind == "number" and prompt.count("number") <= others[0].count("number"):
            others.append(self._prompt(place, "integer", {}))
        return bool(prompt) and prompt not in others

    def _shows_required(self, place: Place) -> bool:
        listed = {"properties": {_FIRST: self._padded((*place, "properties"), "string")}}
        return _differ([self._prompt(place, "object", listed | more) for more in ({}, {"required": [_FIRST]})])

    def _try_values(self, place: Place, kind: str, keyword: str, values: str, beside_enum: bool) -> bool:
        base: Schema = {"enum": ["a" if kind == "string" else 1]} if beside_enum else {}
        if not place:
            base["properties"] = {"a": self._padded(("properties",), "string")}
        nodes = [base, *(base | {keyword: value} for value in _VALUES[values])]
        return _differ([self._prompt(place, kind, node) for node in nodes])

    def _try_name(self, place: Place, name: str) -> bool:
        parts = [self._padded((*place, "properties"), kind) for kind in ("string", "boolean")]
        return _differ([self._prompt(place, "object", {"properties": {name: part}}) for part in parts])

    def _prompt(self, place: Place, kind: str, keywords: Schema) -> str:
        return self._render(self._placed(place, self._padded(place, kind) | keywords))

    def _padded(self, place: Place, kind: str) -> Schema:
        return _bare(kind) | (self.padding(place, kind) or {})

    def _placed(self, place: Place, node: Schema) -> Schema:
        """Gives a whole schema that has the node at that place."""
        if not place:
            return {"properties": {}} | node
        if place[-1] == "items":
            return self._placed(place[:-1], self._padded(place[:-1], "array") | {"items": node})
        return self._placed(place[:-1], self._padded(place[:-1], "object") | {"properties": {_FIRST: node}})


def _bare(kind: str) -> Schema:
    if kind == UNTYPED:
        return {}
    return {"type": ["string", "boolean"] if kind == SEVERAL else kind}


def _differ(prompts: list[str]) -> bool:
    return all(prompts) and len(set(prompts)) == len(prompts)


def _class_of(value: Any) -> str:
    """Names the entry of `_VALUES` that stands for a value, if one does."""
    match value:
        case None:
            return "null"
        case bool():
            return "true" if value else "false"
        case str():
            return "string"
        case int() | float():
            return "number"
        case []:
            return "nothing"
        case list() if all(isinstance(item, str) for item in value):
            return "strings"
        case list() if all(type(item) in (int, float) for item in value):
            return "numbers"
    return ""
