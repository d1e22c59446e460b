"""Knows where a JSON Schema keeps its subschemas, and visits them. The schema may be of any draft, or not valid."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from llmsrv.grammar.schema.references import Schema, target_of

ONE_SCHEMA = frozenset({
    "items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties",
    "not", "if", "then", "else",
})  # fmt: skip
LISTS_OF_SCHEMAS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
MAPS_OF_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas"})
_DEFINITIONS = ("$defs", "definitions")


def with_subschemas(keyword: str, value: Any, change: Callable[[Any], Any]) -> Any:
    """Gives a keyword's value with `change` applied to each subschema in it, if it holds any."""
    if keyword in MAPS_OF_SCHEMAS and isinstance(value, dict):
        return {name: change(each) for name, each in value.items()}
    # Older drafts write a tuple as a list under `items`, followed by `additionalItems`.
    if (keyword in LISTS_OF_SCHEMAS or keyword == "items") and isinstance(value, list):
        return [change(each) for each in value]
    if keyword in ONE_SCHEMA or keyword == "additionalItems":
        return change(value)
    return value


def nodes_of(root: Schema, *others: Schema) -> Iterator[Schema]:
    """Yields each subschema of `root` once, and those of any `others` whose references lead into it.

    A subschema may be changed before the next is asked for. Definitions that nothing refers to come last. A keyword's
    name is no keyword where it names a property or stands in a `const`.
    """
    seen: dict[int, Schema] = {}  # holding a node keeps its id from being reused
    pending: deque[Any] = deque([*others, root])
    while pending:
        if not isinstance(node := pending.pop(), dict) or id(node) in seen:
            continue
        seen[id(node)] = node
        yield node
        for keyword, value in node.items():
            if keyword in _DEFINITIONS and isinstance(value, dict):
                pending.extendleft(value.values())
            else:
                with_subschemas(keyword, value, pending.append)
        pending.append(target_of(node.get("$ref"), root))
