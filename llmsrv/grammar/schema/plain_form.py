"""Rewrites a JSON Schema of any draft in one plain form with the same meaning, or says why it is no schema.

The form is draft 2020-12 without annotations, where every `$ref` names an entry of the root's `$defs`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llmsrv.grammar.schema.lark_strings import LARK_KEYWORD
from llmsrv.grammar.schema.references import Schema, Scope
from llmsrv.grammar.schema.string_formats import FORMATS
from llmsrv.grammar.schema.walk import LISTS_OF_SCHEMAS, MAPS_OF_SCHEMAS, ONE_SCHEMA, with_subschemas
from llmsrv.system.errors import RequestError

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_MOST_NODES = 100_000
_DEFINITIONS = "#/$defs/"

_COUNTS = (
    "minLength", "maxLength", "minItems", "maxItems", "minContains", "maxContains", "minProperties", "maxProperties",
)  # fmt: skip
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_KEYWORDS_OF_TYPE = {
    ("string",): ("minLength", "maxLength", "pattern", "format"),
    ("number", "integer"): (*BOUNDS, "multipleOf"),
    ("array",): ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    ("object",): ("properties", "patternProperties", "additionalProperties", "required", "propertyNames"),
}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_type(value: Any) -> bool:
    return all(name in TYPES for name in (value if isinstance(value, list) else [value]))


_SHAPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(_COUNTS, ("a count", lambda value: _is_number(value) and value >= 0 and value == int(value))),
    **dict.fromkeys(BOUNDS, ("a number", _is_number)),
    **dict.fromkeys(ONE_SCHEMA, ("a schema", lambda value: isinstance(value, dict | bool))),
    **dict.fromkeys((*LISTS_OF_SCHEMAS, "enum"), ("a list", lambda value: isinstance(value, list))),
    **dict.fromkeys(MAPS_OF_SCHEMAS, ("an object", lambda value: isinstance(value, dict))),
    **dict.fromkeys(("$ref", "pattern", "format", LARK_KEYWORD), ("a string", lambda value: isinstance(value, str))),
    "type": (f"among {', '.join(TYPES)}", _is_type),
    "const": ("a value", lambda _: True),
    "multipleOf": ("a number above 0", lambda value: _is_number(value) and value > 0),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
    "required": ("a list of names", _is_names),
    "dependentRequired": (
        "an object of lists of names",
        lambda value: isinstance(value, dict) and all(map(_is_names, value.values())),
    ),
}


def plain_form(schema: Schema) -> Schema:
    """Gives a schema's plain form, or raises RequestError if it is not valid."""
    return _Rewriter().root(schema)


def types_of(node: Schema) -> list[str]:
    kinds = node.get("type", list(TYPES))
    return [kinds] if isinstance(kinds, str) else list(kinds)


class _Rewriter:
    def __init__(self) -> None:
        self._names: dict[int, str] = {}  # by the identity of a reference's target
        self._unwritten: list[tuple[str, Any, Scope]] = []
        self._count = 0

    def root(self, schema: Schema) -> Schema:
        root: Schema = self._node(schema, Scope.of_root(schema), is_entered=True)
        definitions = {}
        while self._unwritten:
            name, target, scope = self._unwritten.pop()
            definitions[name] = self._node(target, scope, is_entered=True)
        return root | {"$defs": definitions} if definitions else root

    def _node(self, given: Any, scope: Scope, *, is_entered: bool = False) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise RequestError(f"{given!r:.40} stands where a schema belongs; give an object, true or false")
        self._count += 1
        if self._count > _MOST_NODES:
            raise RequestError(f"a JSON Schema may have at most {_MOST_NODES} parts, with those that `$ref` names")
        if not is_entered:
            scope = scope.within(given)
        node: Schema = {}
        for key, value in _keywords(given).items():
            if key == "$ref":
                node[key] = self._reference(value, scope)
            elif key in _COUNTS:
                node[key] = int(value)
            else:
                node[key] = with_subschemas(key, value, partial(self._node, scope=scope))
        if isinstance(tag := given.get("discriminator"), dict) and isinstance(tag.get("propertyName"), str):
            node["discriminator"] = {"propertyName": tag["propertyName"]}
        return node

    def _reference(self, reference: str, scope: Scope) -> str:
        target, inner = scope.follow(reference)
        if id(target) not in self._names:
            self._names[id(target)] = name = str(len(self._names))
            self._unwritten.append((name, target, inner))
        return _DEFINITIONS + self._names[id(target)]


def _keywords(given: Schema) -> Schema:
    """Returns the keywords that have an effect, as draft 2020-12 writes them."""
    # Clients in Go write null for what they leave out.
    node = _modernized({key: value for key, value in given.items() if value is not None or key == "const"})
    kinds = types_of(node) if _is_type(node.get("type")) else TYPES
    idle = {key for owners, keys in _KEYWORDS_OF_TYPE.items() if not set(owners) & set(kinds) for key in keys}
    node = {key: value for key, value in node.items() if key in _SHAPES and key not in idle}
    for key, value in node.items():
        wanted, fits = _SHAPES[key]
        if not fits(value):
            raise RequestError(f"`{key}` must be {wanted}, and is {value!r:.40}; correct it")
    if node.get("format") not in FORMATS:
        node.pop("format", None)
    return node


def _modernized(node: Schema) -> Schema:
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node["additionalItems"]
    for bound, strict in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(strict), bool) and node.pop(strict) and bound in node:
            node[strict] = node.pop(bound)
    more: list[Schema] = [{"$ref": node[key]} for key in ("$dynamicRef", "$recursiveRef") if key in node]
    if isinstance(node.get("dependencies"), dict):
        for name, needs in node["dependencies"].items():
            more.append({"dependentRequired" if isinstance(needs, list) else "dependentSchemas": {name: needs}})
    for part in more:
        ((key, value),) = part.items()
        if key not in node:
            node[key] = value
        elif isinstance(node[key], dict) and isinstance(value, dict) and not node[key].keys() & value.keys():
            node[key] = node[key] | value
        elif isinstance(node.setdefault("allOf", []), list):
            node["allOf"] = [*node["allOf"], part]
    return node
