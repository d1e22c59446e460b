"""Turns `oneOf` into `anyOf`, and tells whether that changes its meaning. It works on a schema's plain form."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from llmsrv.grammar.schema.plain_form import types_of
from llmsrv.grammar.schema.references import Schema, target_of

_MOST_STEPS = 200  # for one branch
_MOST_TAGS_TRIED = 4


def as_any_of(node: Schema, root: Schema) -> bool:
    """Rewrites the node's `oneOf`. Returns whether no value fits two of its branches, which makes the two the same."""
    branches = [_alternatives(branch, root) for branch in node["oneOf"]]
    tag = node.get("discriminator", {}).get("propertyName")
    for each in (each for branch in branches for each in branch):
        # OpenAPI and Pydantic need the tag, but a tag with a default is not listed as required.
        if tag in each.get("properties", ()) and tag not in each.get("required", ()):
            each["required"] = [*each.get("required", ()), tag]
    union = node.pop("oneOf")
    if "anyOf" in node:
        node["allOf"] = [*node.get("allOf", ()), {"anyOf": union}]
    else:
        node["anyOf"] = union
    first = next((each for branch in branches for each in branch if "required" in each), {})
    tags = islice((name for name in first.get("required", ()) if _tags(first, name, root)), _MOST_TAGS_TRIED)
    return any(_are_apart(branches, name, root) for name in (None, *tags))


def _alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Returns schemas that together admit all that this one does."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MOST_STEPS):
        if not pending:
            return found
        if (node := pending.pop()) is False:
            continue
        if node is True:
            found.append({})
        elif "type" in node or not node.keys() & {"$ref", "anyOf", "oneOf"}:
            found.append(node)
        elif "$ref" in node:
            pending.append(target_of(node["$ref"], root))
        else:
            pending += node.get("anyOf", node.get("oneOf"))[:_MOST_STEPS]
    return [{}]


def _are_apart(branches: list[list[Schema]], tag: str | None, root: Schema) -> bool:
    taken: set[tuple[str, str | None]] = set()
    for branch in branches:
        kinds = {kind for each in branch for kind in _tagged_types(each, tag, root)}
        if kinds & taken or (tag is not None and ("object", None) in kinds):
            return False
        taken |= kinds
    return True


def _tagged_types(node: Schema, tag: str | None, root: Schema) -> Iterator[tuple[str, str | None]]:
    for kind in types_of(node):
        if kind == "object" and tag is not None and (values := _tags(node, tag, root)):
            yield from ((kind, value) for value in values)
        else:
            yield "number" if kind == "integer" else kind, None


def _tags(node: Schema, name: str, root: Schema) -> list[str]:
    """Returns the strings that a required property must be among, or none if it is not like that."""
    if name not in node.get("required", ()):
        return []
    return listed_strings(node.get("properties", {}).get(name, True), root)


def listed_strings(schema: Any, root: Schema) -> list[str]:
    """Returns all the values that a schema may admit, if it lists them and they are few strings."""
    values: list[Any] = []
    for each in _alternatives(schema, root):
        values += [each["const"]] if "const" in each else each.get("enum", [None])[: _MOST_STEPS + 1]
        if len(values) > _MOST_STEPS:
            return []
    return values if all(isinstance(value, str) for value in values) else []
