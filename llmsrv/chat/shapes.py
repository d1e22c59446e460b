"""Takes JSON Schemas apart, for the syntaxes whose arguments are not JSON and so cannot use %json."""

import json
from typing import Any, NamedTuple
from urllib.parse import unquote

from llmsrv.chat.conversation import Schema
from llmsrv.chat.lark import UnenforceableError

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")

_MOST_STEPS = 500
_BRANCHING = ("$ref", "anyOf", "oneOf", "allOf")
_MEMBERS = frozenset({"properties", "additionalProperties"})
_RARE = frozenset({"patternProperties", "minProperties", "maxProperties", "prefixItems", "additionalItems"})
_LIMITS = frozenset({
    "required", "items", "minItems", "maxItems", "pattern", "minLength", "maxLength",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
})  # fmt: skip
_KEYWORDS = _MEMBERS | _RARE | _LIMITS | {"type", "enum", "const", "format", *_BRANCHING}
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31|02-29)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?(\.[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?)*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "hostname": _HOST,
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_HOST}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:\/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}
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
    """The alternatives that a schema allows, each with one `type` and, if it is one value, `const`.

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
            current = _constraints(current)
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


def _constraints(schema: Any) -> Schema:
    return {} if schema is True else {key: value for key, value in schema.items() if key in _KEYWORDS}


def _resolved(reference: str, root: Schema) -> Any:
    start, *steps = reference.split("/")
    if start != "#":
        raise UnenforceableError("it refers to a schema by something other than a path from #")
    target: Any = root
    for step in steps:
        target = target[int(step) if isinstance(target, list) else unquote(step).replace("~1", "/").replace("~0", "~")]
    return target


def _merged(first: Schema, branch: Any) -> Schema:
    second = _constraints(branch)
    clash = any(first[key] != second[key] for key in first.keys() & second.keys())
    if clash or (first.keys() & _MEMBERS and second.keys() & _MEMBERS):
        raise UnenforceableError("it combines schemas that limit the same thing")
    return first | second


def _by_type(schema: Schema) -> list[Schema]:
    types = schema.get("type", TYPES)
    types = [kind for kind in TYPES if kind in ([types] if isinstance(types, str) else types)]
    if not schema.keys() & {"enum", "const"}:
        return [schema | {"type": kind} for kind in types]
    values = [schema["const"]] if "const" in schema else schema["enum"]
    return [schema | {"type": type_of(value), "const": value} for value in values if fits(value, types)]


def refuse_beyond_reach(shape: Schema) -> None:
    """For a shape whose grammar is written by hand."""
    if unread := shape.keys() & (_RARE | _LIMITS | _MEMBERS if "const" in shape else _RARE):
        raise UnenforceableError(f"this model's syntax cannot apply {min(unread)} here")


def members_of(shape: Schema) -> tuple[list[Member], Any]:
    """An object's named members, and the schema of any others: False unless it asks for them or names none."""
    listed, required = shape.get("properties", {}), shape.get("required", [])
    others = shape.get("additionalProperties", True)
    schemas = listed | {name: others for name in required if name not in listed}
    members = [Member(name, schema, name in required) for name, schema in schemas.items() if schema is not False]
    return members, shape.get("additionalProperties", not listed)


def string_limits(shape: Schema) -> list[str]:
    """Lark's regular expressions, all of which the string must match."""
    limits = []
    if "format" in shape:
        if str(shape["format"]) not in _FORMATS:
            raise UnenforceableError(f"this model's syntax can apply only the formats {', '.join(_FORMATS)}")
        limits.append(f"/{_FORMATS[shape['format']]}/")
    if shape.keys() & {"minLength", "maxLength"}:
        limits.append(f"/(?s:.{{{shape.get('minLength', 0)},{shape.get('maxLength', '')}}})/")
    if pattern := shape.get("pattern"):
        from llguidance import regex_to_lark  # start-up need not pay for the import

        # A schema's pattern may match anywhere, and Lark's must match the whole.
        pattern = pattern[1:] if pattern.startswith("^") else f"(?s:.*){pattern}"
        pattern = pattern[:-1] if pattern.endswith("$") and not pattern.endswith("\\$") else f"{pattern}(?s:.*)"
        limits.append(f"/(?:{regex_to_lark(pattern, 'dw')})/")
    return limits


def standalone(shape: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, with its references still true."""
    if '"$ref"' not in json.dumps(shape):
        return shape
    text = json.dumps(shape | {"$defs": {"root": root}})
    return dict(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root')))
