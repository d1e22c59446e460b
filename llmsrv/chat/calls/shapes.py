"""Takes JSON Schemas apart, for the grammars of arguments, which %json would hold to one order and one notation."""

import json
from collections.abc import Set
from typing import Any, NamedTuple

from llmsrv.chat.calls.lark import UnenforceableError
from llmsrv.chat.conversation import Schema
from llmsrv.grammar.schema.grammar_text import close_objects
from llmsrv.grammar.schema.plain_form import TYPES
from llmsrv.grammar.schema.references import is_pointer, target_of
from llmsrv.grammar.schema.string_formats import FORMAT_PATTERNS

CONTAINERS = frozenset({"array", "object"})

_MOST_STEPS = 500
_BRANCHING = ("$ref", "anyOf", "oneOf", "allOf")
_MEMBERS = frozenset({"properties", "additionalProperties"})
_RARE = frozenset({"patternProperties", "minProperties", "maxProperties", "prefixItems", "additionalItems"})
_LIMITS = frozenset({
    "required", "items", "minItems", "maxItems", "pattern", "minLength", "maxLength",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
})  # fmt: skip
_KEYWORDS = _MEMBERS | _RARE | _LIMITS | {"type", "enum", "const", "format", *_BRANCHING}
_LOWER_LIMITS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_LIMITS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_PYTHON_TYPES = {str: "string", float: "number", int: "integer", bool: "boolean", list: "array", dict: "object"}


class Member(NamedTuple):
    name: str
    schema: Any
    required: bool


def type_of(value: object) -> str:
    return _PYTHON_TYPES.get(type(value), "null")


def fits(value: object, types: Any) -> bool:
    return type_of(value) in types or (type_of(value) == "integer" and "number" in types)


def shapes_of(schema: Any, root: Schema) -> list[Schema]:
    """Lists the alternatives that a schema allows, each with one `type` and, if it is one value, `const`.

    oneOf is read as anyOf. That is exact for the schemas that llguidance accepts, whose branches do not overlap.
    """
    shapes: list[Schema] = []
    pending = [schema]
    try:
        for _ in range(_MOST_STEPS):
            if not pending:
                return shapes
            if (current := pending.pop()) is False:
                continue
            current = constraints(current)
            if keyword := next((keyword for keyword in _BRANCHING if keyword in current), None):
                branches = current.pop(keyword)
                if keyword == "$ref":
                    pending.append(_merged(current, _resolved(branches, root)))
                elif keyword == "allOf":
                    for branch in branches:
                        current = _merged(current, branch)
                    pending.append(current)
                else:
                    pending += [_merged(current, branch) for branch in reversed(branches)]
            else:
                shapes += _by_type(current)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnenforceableError("it is not a valid JSON Schema") from error
    raise UnenforceableError("it has too many alternatives")


def constraints(schema: Any) -> Schema:
    """Leaves out the keywords that limit no value, such as descriptions."""
    return {} if schema is True else {key: value for key, value in schema.items() if key in _KEYWORDS}


def _resolved(reference: str, root: Schema) -> Any:
    if not is_pointer(reference):
        raise UnenforceableError("it refers to a schema by something other than a path from #")
    if (target := target_of(reference, root)) is None:
        raise UnenforceableError("it is not a valid JSON Schema")
    return target


def _merged(first: Schema, branch: Any) -> Schema:
    """Returns a schema for the values that fit both."""
    if branch is False:
        return {"enum": []}
    second = constraints(branch)
    merged = first | second
    for key in (first.keys() & second.keys()).difference(_MEMBERS, _BRANCHING):
        if first[key] != second[key]:
            merged[key] = _stricter(key, first[key], second[key])
    if both := [key for key in _BRANCHING if key in first and key in second]:
        # The second's are taken up in a later round.
        later = [part for key in both for part in (second[key] if key == "allOf" else [{key: second[key]}])]
        merged |= {key: first[key] for key in both}
        merged["allOf"] = [*merged.get("allOf", ()), *later]
    for family in ({"patternProperties", *_MEMBERS}, {"prefixItems", "additionalItems", "items"}):
        if first.keys() & family and second.keys() & family and merged.keys() & family & _RARE:
            raise UnenforceableError("it combines schemas that limit the same thing")
    if first.keys() & _MEMBERS and second.keys() & _MEMBERS:
        merged |= _merged_members(first, second)
    return merged


def _stricter(key: str, first: Any, second: Any) -> Any:
    if key == "required":
        return list(dict.fromkeys([*first, *second]))
    if key == "type":
        first, second = ([kinds] if isinstance(kinds, str) else kinds for kinds in (first, second))
        return [kind for kind in TYPES if all(_is_among(kind, kinds) for kinds in (first, second))]
    if key == "items":
        return {"allOf": [first, second]}
    if key in (*_LOWER_LIMITS, *_UPPER_LIMITS) and bool not in (type(first), type(second)):
        return max(first, second) if key in _LOWER_LIMITS else min(first, second)
    raise UnenforceableError("it combines schemas that limit the same thing")


def _is_among(kind: str, kinds: list[str]) -> bool:
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _merged_members(first: Schema, second: Schema) -> Schema:
    def both(name: str | None) -> Any:
        parts = [
            each.get("properties", {}).get(name, each.get("additionalProperties", True)) for each in (first, second)
        ]
        parts = [part for part in parts if part is not True]
        return parts[0] if len(parts) == 1 else {"allOf": parts or [True]}

    merged = {"properties": {name: both(name) for name in first.get("properties", {}) | second.get("properties", {})}}
    if "additionalProperties" in first or "additionalProperties" in second:
        is_closed = any(each.get("additionalProperties") is False for each in (first, second))
        return merged | {"additionalProperties": False if is_closed else both(None)}
    return merged


def _by_type(schema: Schema) -> list[Schema]:
    types = schema.get("type", TYPES)
    types = [kind for kind in TYPES if kind in ([types] if isinstance(types, str) else types)]
    if not schema.keys() & {"enum", "const"}:
        return [schema | {"type": kind} for kind in types]
    values = [schema["const"]] if "const" in schema else schema["enum"]
    if "const" in schema and "enum" in schema and json.dumps(schema["const"]) not in map(json.dumps, schema["enum"]):
        return []
    return [schema | {"type": type_of(value), "const": value} for value in values if fits(value, types)]


def refuse_beyond_reach(shape: Schema, beside: Set[str] = frozenset()) -> None:
    """Refuses a shape that a grammar written by hand would hold only in part. `beside` is what else that one reads."""
    if unread := shape.keys() & (_RARE | _LIMITS | _MEMBERS if "const" in shape else _RARE - beside):
        raise UnenforceableError(f"this model's syntax cannot apply {min(unread)} here")


def members_of(shape: Schema, root: Schema) -> tuple[list[Member], Any]:
    """Gives an object's named members, and the schema of any others: False unless it asks for them or names none."""
    listed, required = shape.get("properties", {}), shape.get("required", [])
    others = shape.get("additionalProperties", True)
    schemas = listed | {name: others for name in required if name not in listed}
    if not all(shapes_of(schemas[name], root) for name in required):
        raise UnenforceableError("no value fits it")
    members = [Member(name, schema, name in required) for name, schema in schemas.items() if shapes_of(schema, root)]
    return members, shape.get("additionalProperties", not listed)


def string_limits(shape: Schema) -> list[str]:
    """Gives the regular expressions, in Lark, that a string must all match."""
    limits = []
    if known := FORMAT_PATTERNS.get(str(shape.get("format"))):
        limits.append(f"/{known}/")
    if shape.keys() & {"minLength", "maxLength"}:
        limits.append(f"/(?s:.{{{shape.get('minLength', 0)},{shape.get('maxLength', '')}}})/")
    if pattern := shape.get("pattern"):
        from llguidance import regex_to_lark  # start-up need not pay for the import

        # A schema's pattern may match anywhere, and Lark's must match the whole.
        pattern = pattern[1:] if pattern.startswith("^") else f"(?s:.*){pattern}"
        pattern = pattern[:-1] if pattern.endswith("$") and not pattern.endswith("\\$") else f"{pattern}(?s:.*)"
        limits.append(f"/(?:{regex_to_lark(pattern, 'dw')})/")
    return limits


def closed(schema: Schema) -> Schema:
    """Copies a schema, and makes each part that lists properties an object with no others, as %json has it."""
    root: Schema = json.loads(json.dumps(schema))
    close_objects(root)
    return root
