"""Checks a JSON Schema for what llguidance would accept and should not, and writes it for llguidance."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from llmsrv.errors import RequestError

DEEPEST = 100
MOST_PROPERTIES = 500  # compiling takes time quadratic in one object's optional properties

# Room to indent, and no room for a small model to loop in.
_WHITESPACE = r" |\n{1,2}[ \t]{0,20}"
_LAYOUT_OPTIONS = ("whitespace_flexible", "whitespace_pattern", "item_separator", "key_separator")


def schema_text(schema: object, *, own_layout: bool) -> str:
    """`own_layout` honours the spacing options under "x-guidance". Those that relax the schema never are."""
    if schema is False:
        raise RequestError("the JSON Schema `false` admits no value")
    schema = {} if schema is True else schema
    if not isinstance(schema, Mapping):
        raise RequestError("a JSON Schema must be an object or a boolean")
    _check_shape(schema)
    if not _Finiteness(schema).holds():
        raise RequestError("the JSON Schema admits no value: through `$ref`, it requires itself without end")
    given = schema.get("x-guidance") if own_layout else None
    options = {key: given[key] for key in _LAYOUT_OPTIONS if key in given} if isinstance(given, Mapping) else {}
    if options.get("whitespace_flexible") is not False:
        options.setdefault("whitespace_pattern", _WHITESPACE)
    try:
        return json.dumps({**schema, "x-guidance": options}, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise RequestError(f"the JSON Schema is not valid JSON: {error}") from None


def _check_shape(schema: Mapping[str, Any]) -> None:
    level: list[Any] = [schema]
    for _ in range(DEEPEST):
        for node in level:
            for key in ("properties", "patternProperties", "required") if isinstance(node, Mapping) else ():
                if isinstance(node.get(key), Mapping | list) and len(node[key]) > MOST_PROPERTIES:
                    raise RequestError(f"an object in a JSON Schema may name at most {MOST_PROPERTIES} properties")
        children = (child for node in level for child in (node.values() if isinstance(node, Mapping) else node))
        level = [child for child in children if isinstance(child, dict | list | tuple)]
        if not level:
            return
    raise RequestError(f"a JSON Schema may nest at most {DEEPEST} levels deep")


class _Finiteness:
    """Whether some finite value can match, going by `$ref` alone. When in doubt, one can."""

    def __init__(self, root: Mapping[str, Any]) -> None:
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
        if not isinstance(node, Mapping):
            return True
        needed = [*_listed(node, "allOf")]
        if node.get("type") == "object" and isinstance(properties := node.get("properties"), Mapping):
            needed += [properties.get(name) for name in _listed(node, "required") if isinstance(name, str)]
        if node.get("type") == "array" and node.get("minItems") and "prefixItems" not in node:
            needed.append(node.get("items"))
        choices = filter(None, (_listed(node, "anyOf"), _listed(node, "oneOf")))
        return (
            self._target_can_end(node.get("$ref"), user)
            and all(self._can_end(each, user) for each in needed)
            and all(any(self._can_end(each, user) for each in options) for options in choices)
        )

    def _target_can_end(self, reference: object, user: object) -> bool:
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return True
        target: object = self._root
        for step in unquote(reference).split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        if id(target) not in self._finite:
            self._pending[id(target)] = target
        self._users.setdefault(id(target), {})[id(user)] = user
        return self._finite.get(id(target), False)


def _listed(node: Mapping[str, Any], key: str) -> list[Any]:
    value = node.get(key)
    return value if isinstance(value, list) else []
