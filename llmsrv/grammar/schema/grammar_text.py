"""Checks a JSON Schema for what llguidance would accept and should not, and writes it for llguidance."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llmsrv.grammar.schema.references import Schema, is_pointer, target_of
from llmsrv.grammar.schema.string_formats import FORMATS, REAL_DAY
from llmsrv.grammar.schema.walk import nodes_of
from llmsrv.system.errors import RequestError

LONGEST_SCHEMA = 2**18
DEEPEST = 100
MOST_PROPERTIES = 500  # compiling takes time quadratic in one object's optional properties
MOST_PROPERTIES_IN_ALL = 5000
LONGEST_PATTERN = 1000  # one step can take time cubic in a pattern's length
LARGEST_NUMBER = 2**53 - 1  # llguidance rounds every number to a double

NO_VALUE = "admits no value"  # in each message that says so

# Room to indent, and no room for a small model to loop in.
_WHITESPACE = r" |\n{1,2}[ \t]{0,20}"
_LAYOUT_OPTIONS = ("whitespace_flexible", "whitespace_pattern", "item_separator", "key_separator")
_CONTROL_ESCAPE = re.compile(r"\\u00[01]")

_VACUOUS: dict[str, tuple[object, ...]] = {"uniqueItems": (False,), "propertyNames": (True, {}, {"type": "string"})}
_SHAPING = frozenset({
    "$ref", "anyOf", "allOf", "const", "enum", "properties", "required", "additionalProperties", "minProperties",
    "items", "prefixItems",
})  # fmt: skip


def schema_text(schema: object, *, embedded: bool) -> str:
    """Checks a schema and writes it as JSON. One `embedded` in Lark keeps its spacing options, and no others."""
    root = own_copy(schema)
    nodes = list(nodes_of(root))
    if sum(len(_mapped(node, "properties")) for node in nodes) > MOST_PROPERTIES_IN_ALL:
        raise RequestError(f"a JSON Schema may name at most {MOST_PROPERTIES_IN_ALL} properties in all")
    for node in nodes:
        _check_sizes(node)
        _check_references(node)
        _check_least_properties(node)
        _keep_numbers_exact(node)
        _drop_needless(node)
        _keep_dates_real(node)
    close_objects(root)
    if not _Finiteness(root).holds():
        raise RequestError(f"it {NO_VALUE}: through `$ref`, it requires itself without end")

    given = _mapped(root, "x-guidance") if embedded else {}
    options = {key: given[key] for key in _LAYOUT_OPTIONS if key in given}
    if options.get("whitespace_flexible") is not False:
        options.setdefault("whitespace_pattern", _WHITESPACE)
    # Spelled with \u, a listed property's name would pass for an unlisted one, and escape its schema.
    if not _CONTROL_ESCAPE.search(json.dumps([_literals(node) for node in nodes])):
        options["json_allowed_escapes"] = 'nrbtf\\"'
    return json.dumps(root | {"x-guidance": options}, separators=(",", ":"))


def close_objects(root: Schema) -> None:
    """Gives each object that lists its properties no others, unless some value answers to two schemas."""
    nodes = list(nodes_of(root))
    if not any(map(_intersects, nodes)):
        for node in nodes:
            _close(node)


def own_copy(schema: object) -> Schema:
    """Copies a schema that is JSON, and within the limits on length and depth."""
    if schema is False:
        raise RequestError("the JSON Schema `false` admits no value; send one that some value fits")
    schema = {} if schema is True else schema
    if not isinstance(schema, Mapping):
        raise RequestError("a JSON Schema must be an object or a boolean")
    level: list[Any] = [schema]
    parts = 0
    for _ in range(DEEPEST):
        parts += sum(map(len, level))
        if parts > LONGEST_SCHEMA:
            raise RequestError(f"a JSON Schema may be at most {LONGEST_SCHEMA} characters long")
        children = (child for node in level for child in (node.values() if isinstance(node, Mapping) else node))
        level = [child for child in children if isinstance(child, dict | list | tuple)]
    if level:
        raise RequestError(f"a JSON Schema may nest at most {DEEPEST} levels deep")
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError) as error:
        raise RequestError(f"the JSON Schema is not valid JSON: {error}") from None
    if len(text) > LONGEST_SCHEMA:
        raise RequestError(f"a JSON Schema may be at most {LONGEST_SCHEMA} characters long")
    copy: Schema = json.loads(text)
    return copy


def _check_sizes(node: Schema) -> None:
    required, patterned = _listed(node, "required"), _mapped(node, "patternProperties")
    if max(len(required), len(patterned), len(_mapped(node, "properties"))) > MOST_PROPERTIES:
        raise RequestError(f"an object in a JSON Schema may name at most {MOST_PROPERTIES} properties")
    if any(isinstance(each, str) and len(each) > LONGEST_PATTERN for each in (node.get("pattern"), *patterned)):
        raise RequestError(f"a `pattern` in a JSON Schema may be at most {LONGEST_PATTERN} characters long")


def _check_references(node: Schema) -> None:
    """Refuses `$recursiveRef`, which llguidance ignores, and any `$ref` that could lead to unchecked parts."""
    if "$recursiveRef" in node or ("$ref" in node and not is_pointer(node["$ref"])):
        raise RequestError("a reference must be a `$ref` with a path from #")


def _keep_dates_real(node: Schema) -> None:
    if node.get("format") not in ("date", "date-time") or node.keys() & {"const", "enum"}:
        return
    real = {"pattern": REAL_DAY}
    if node.setdefault("pattern", REAL_DAY) != REAL_DAY and real not in _listed(node, "allOf"):
        node["allOf"] = [*_listed(node, "allOf"), real]


def _check_least_properties(node: Schema) -> None:
    """Refuses a `minProperties` that a model could meet by writing one name twice, which no grammar prevents."""
    if (
        isinstance(least := node.get("minProperties"), int)
        and least > len(set(map(str, _listed(node, "required")))) + 1
    ):
        raise RequestError(f"`minProperties` of {least} cannot be enforced; name the properties in `required`")


def _keep_numbers_exact(node: Schema) -> None:
    """Tightens a bound that only says "fits 64 bits", and refuses one that needs a number beyond a double."""
    pending = [node.get("const"), node.get("enum")]
    for key, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if isinstance(bound := node.get(key), int | float):
            if bound * sign > LARGEST_NUMBER:
                node[key] = sign * LARGEST_NUMBER
            pending.append(node[key])
    while pending:
        if isinstance(value := pending.pop(), dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float) and abs(value) > LARGEST_NUMBER:
            raise RequestError(f"a JSON Schema cannot demand a number of size over {LARGEST_NUMBER}; use a string")


def _drop_needless(node: Schema) -> None:
    # Under an older draft, llguidance would skip the keywords of later ones without a word.
    node.pop("$schema", None)
    if isinstance(node.get("format"), str) and node["format"] not in FORMATS:
        del node["format"]
    if not isinstance(node.get("items"), list):  # it means nothing then, but llguidance would skip `prefixItems`
        node.pop("additionalItems", None)
    for key, values in _VACUOUS.items():
        if key in node and node[key] in values:
            del node[key]


def _intersects(node: Schema) -> bool:
    """Tells whether a value here answers to two schemas, so that closing one could shut out the other's properties."""
    if "oneOf" in node or "patternProperties" in node or len(_listed(node, "allOf")) > 1:
        return True
    return any(key in node for key in ("$ref", "anyOf", "allOf", "const", "enum")) and len(node.keys() & _SHAPING) > 1


def _close(node: Schema) -> None:
    """Makes a schema that lists properties an object with no others, as in llama-server; a model would invent some."""
    if properties := _mapped(node, "properties"):
        node.setdefault("type", "object")
        needs_more = isinstance(least := node.get("minProperties"), int) and least > len(properties)
        if not needs_more and all(str(name) in properties for name in _listed(node, "required")):
            node.setdefault("additionalProperties", False)
    elif "items" in node or "prefixItems" in node:
        node.setdefault("type", "array")


def _literals(node: Schema) -> list[object]:
    return [node.get("const"), node.get("enum"), node.get("required"), *_mapped(node, "properties")]


class _Finiteness:
    """Works out whether some finite value can match, going by `$ref` alone. When in doubt, one can."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._finite: dict[int, bool] = {}  # by the identity of a reference's target
        self._users: dict[int, dict[int, object]] = {}
        self._pending: dict[int, object] = {id(root): root}
        self._steps_left = 200_000

    def holds(self) -> bool:
        while self._pending and self._steps_left > 0:
            key = next(iter(self._pending))
            target = self._pending.pop(key)
            self._finite.setdefault(key, False)
            if not self._finite[key] and self._can_end(target, target):
                self._finite[key] = True
                self._pending |= self._users.pop(key, {})
        return self._finite[id(self._root)] or self._steps_left <= 0

    def _can_end(self, node: object, user: object) -> bool:
        self._steps_left -= 1
        if not isinstance(node, dict):
            return True
        needed = [*_listed(node, "allOf")]
        if node.get("type") == "object":
            needed += [_mapped(node, "properties").get(str(name)) for name in _listed(node, "required")]
        if node.get("type") == "array" and node.get("minItems") and "prefixItems" not in node:
            needed.append(node.get("items"))
        choices = filter(None, (_listed(node, "anyOf"), _listed(node, "oneOf")))
        return (
            self._target_can_end(node.get("$ref"), user)
            and all(self._can_end(each, user) for each in needed)
            and all(any(self._can_end(each, user) for each in options) for options in choices)
        )

    def _target_can_end(self, reference: object, user: object) -> bool:
        if (target := target_of(reference, self._root)) is None:
            return True
        if id(target) not in self._finite:
            self._pending[id(target)] = target
        self._users.setdefault(id(target), {})[id(user)] = user
        return self._finite.get(id(target), False)


def _listed(node: Schema, key: str) -> list[Any]:
    value = node.get(key)
    return value if isinstance(value, list) else []


def _mapped(node: Schema, key: str) -> Schema:
    value = node.get(key)
    return value if isinstance(value, dict) else {}
