"""Rewrites a schema without the factoring that a template cannot follow: references, `allOf`, and unions of types.

The result keeps every annotation, and is for the model to read. The grammar is built from the original.
"""

import json
from functools import partial
from typing import Any

from llmsrv.chat.conversation import Schema
from llmsrv.chat.history import paragraphs
from llmsrv.grammar.schema.references import target_of
from llmsrv.grammar.schema.walk import nodes_of, with_subschemas

MOST_GROWTH = 4  # what is copied in for references, in lengths of the schema

_DEFINITIONS = ("$defs", "definitions")
_UNIONS = ("anyOf", "oneOf")
_LONGEST_CHAIN = 16
_NULL = {"type": "null"}


def flattened(schema: Schema) -> Schema:
    """Copies definitions to where they are used. A recursive one stays in the root, as do those past the limits."""
    body = {key: value for key, value in schema.items() if key not in _DEFINITIONS}
    flat: Schema = _Flattener(schema).node(body, (id(schema),))
    return _with_union_properties(flat) | _definitions_for(flat, schema)


class _Flattener:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._room = MOST_GROWTH * len(json.dumps(root))

    def node(self, given: Any, chain: tuple[int, ...]) -> Any:
        """Flattens a subschema. `chain` has the identities of the targets that it is within."""
        if not isinstance(given, dict):
            return given
        # Clients in Go write null for what they leave out.
        present = {key: value for key, value in given.items() if value is not None or key in ("const", "default")}
        node = {key: with_subschemas(key, value, partial(self.node, chain=chain)) for key, value in present.items()}
        target = target_of(node.get("$ref"), self._root)
        if isinstance(target, dict) and self._may_copy(target, chain):
            del node["$ref"]
            node = _with_all(node, [self.node(target, (*chain, id(target)))])
        if isinstance(node.get("allOf"), list):
            parts = node.pop("allOf")
            node = _with_all(node, parts)
        return _with_plain_type(_without_simple_union(node))

    def _may_copy(self, target: Schema, chain: tuple[int, ...]) -> bool:
        if id(target) in chain or len(chain) > _LONGEST_CHAIN or self._room < 0:
            return False
        self._room -= len(json.dumps(target))
        return self._room >= 0


def _with_all(node: Schema, parts: list[Any]) -> Schema:
    """Merges parts into a node. What a part says differently stays under `allOf`."""
    properties: Schema = {}
    lists: dict[str, list[Any]] = {"required": [], "description": [], "allOf": []}
    whole: Schema = {}
    for part in (node, *parts):
        if not isinstance(part, dict):
            lists["allOf"].append(part)
            continue
        for key, value in part.items():
            if key == "properties" and isinstance(value, dict):
                whole.setdefault(key, properties)
                for name, each in value.items():
                    if properties.setdefault(name, each) != each:
                        lists["allOf"].append({key: {name: each}})
            elif key in ("required", "allOf") and isinstance(value, list):
                lists[key] += value
            elif key == "description" and isinstance(value, str):
                lists[key].append(value)
            elif whole.setdefault(key, value) != value and key != "title":
                lists["allOf"].append({key: value})
    merged = lists | {"description": paragraphs(*dict.fromkeys(lists["description"]))}
    return whole | {key: value for key, value in merged.items() if value}


def _without_simple_union(node: Schema) -> Schema:
    """Writes "this or null" as `nullable`, and a union of bare types as a list of types."""
    for key in _UNIONS:
        if not isinstance(branches := node.get(key), list) or not all(isinstance(each, dict) for each in branches):
            continue
        rest = {name: value for name, value in node.items() if name != key}
        others = [branch for branch in branches if branch != _NULL]
        if len(others) == 1:
            node = _with_all(rest, others) | ({"nullable": True} if _NULL in branches else {})
        elif "type" not in node and all(each.keys() == {"type"} and isinstance(each["type"], str) for each in branches):
            node = rest | {"type": [branch["type"] for branch in branches]}
    return node


def _with_plain_type(node: Schema) -> Schema:
    """Gives a node the one type that it implies, since templates choose what to print by that."""
    if isinstance(node.get("const"), str) and "enum" not in node:
        node = {key: value for key, value in node.items() if key != "const"} | {"enum": [node["const"]]}
    kinds, choices = node.get("type"), node.get("enum")
    if isinstance(kinds, list) and len(others := [kind for kind in kinds if kind != "null"]) == 1:
        return node | {"type": others[0]} | ({"nullable": True} if "null" in kinds else {})
    if kinds is not None:
        return node
    if isinstance(choices, list) and choices and all(isinstance(choice, str) for choice in choices):
        return node | {"type": "string"}
    if "properties" in node:
        return node | {"type": "object"}
    return node | {"type": "array"} if "items" in node else node


def _with_union_properties(root: Schema) -> Schema:
    """Lists the parameters that only the branches of a union have, or the tool would seem to take none of them."""
    listed = root.get("properties", {})
    branches = [branch for key in _UNIONS if isinstance(root.get(key), list) for branch in root[key]]
    kinds: dict[str, list[Any]] = {}
    for branch in branches:
        if isinstance(branch, dict) and isinstance(branch.get("properties"), dict):
            for name, part in branch["properties"].items():
                kinds.setdefault(name, []).append(part.get("type") if isinstance(part, dict) else None)
    if not kinds or not isinstance(listed, dict):
        return root
    added = {
        name: {"type": first} if first and all(kind == first for kind in others) else {}
        for name, (first, *others) in kinds.items()
        if name not in listed
    }
    return root | {"properties": listed | added}


def _definitions_for(flat: Schema, root: Schema) -> Schema:
    """Gives those of the root's definitions that the references left in `flat` lead to."""
    every = {key: root[key] for key in _DEFINITIONS if isinstance(root.get(key), dict)}
    reached: set[int] = set()
    pending = [flat]
    while pending:
        for node in nodes_of(pending.pop()):
            if node.keys() & {"$dynamicRef", "$recursiveRef"}:
                return every
            if not isinstance(reference := node.get("$ref"), str) or reference == "#":
                continue
            steps = reference.split("/")[:3]
            if len(steps) < 3 or steps[0] != "#" or steps[1] not in every:
                return every
            if id(target := target_of("/".join(steps), root)) not in reached:
                reached.add(id(target))
                pending.append(target)
    kept = {key: {name: each for name, each in every[key].items() if id(each) in reached} for key in every}
    return {key: definitions for key, definitions in kept.items() if definitions}
