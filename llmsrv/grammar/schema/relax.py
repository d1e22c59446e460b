"""Asks less of a value, where a grammar cannot hold all of its schema. Each step changes a plain form in place."""

import json
from collections.abc import Callable
from itertools import count
from typing import Any

from llmsrv.grammar.schema.grammar_text import LONGEST_PATTERN, MOST_PROPERTIES, close_objects
from llmsrv.grammar.schema.patterns import loosened
from llmsrv.grammar.schema.plain_form import BOUNDS, types_of
from llmsrv.grammar.schema.references import Schema, target_of
from llmsrv.grammar.schema.string_formats import FORMAT_PATTERNS
from llmsrv.grammar.schema.unions import as_any_of, listed_strings
from llmsrv.grammar.schema.walk import nodes_of

_CONDITIONS = ("if", "then", "else", "dependentRequired", "dependentSchemas")
_BEYOND_GRAMMARS = (
    *_CONDITIONS, "not", "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems",
    "unevaluatedProperties",
)  # fmt: skip
_COMBINING = ("$ref", "anyOf", "allOf")
_SCALAR_LIMITS = (
    ("pattern",), ("multipleOf",), ("minLength", "maxLength"), ("format",), BOUNDS, ("const", "enum"),
)  # fmt: skip
_MOST_OUTLINED = 2000


def drop_what_no_grammar_holds(root: Schema) -> bool:
    """Drops those keywords, and returns whether every value that the schema now admits is still valid."""
    is_exact = True
    for node in list(nodes_of(root)):  # while every subschema still has its whole meaning
        _restate(node, root)
    for node in nodes_of(root):
        if "oneOf" in node:
            is_exact &= as_any_of(node, root)
        node.pop("discriminator", None)  # beside any other keyword, llguidance cannot follow a `$ref` that recurs
        if node.keys() & _CONDITIONS:
            _admit_conditional_properties(node)
        if len(node.get("properties", ())) > MOST_PROPERTIES or len(node.get("required", ())) > MOST_PROPERTIES:
            _list_fewer_properties(node)
            is_exact = False
        for key in node.keys() & _BEYOND_GRAMMARS:
            del node[key]
            is_exact = False
        if "pattern" in node and (looser := loosened(node["pattern"], inner_anchors=True)) != node["pattern"]:
            node["pattern"] = looser
            is_exact = False
    close_objects(root)  # now, since `patternProperties` would leave all of them open
    for node in nodes_of(root):
        if "propertyNames" in node:
            is_exact &= _hold_names(node, root)
    return is_exact


def _restate(node: Schema, root: Schema) -> None:
    """Says with the keywords of a grammar what can be said so."""
    if not node.keys() & {*_COMBINING, "oneOf", "if", "dependentSchemas", "contains"}:
        for late, early in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
            if late in node:
                node.setdefault(early, node.pop(late))
    if node.get("not") in (True, {}):  # zod's `never` and `undefined`
        del node["not"]
        node["enum"] = []
    if "contains" in node:
        node["minItems"] = max(node.get("minItems", 0), node.get("minContains", 1))
    is_unique = node.get("uniqueItems", False)
    if is_unique and "prefixItems" not in node and (values := listed_strings(node.get("items", True), root)):
        node["maxItems"] = min(node.get("maxItems", len(values)), len(values))
    if not is_unique or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)


def _admit_conditional_properties(node: Schema) -> None:
    """Lets an object that lists its properties take others, if a condition may ask for some."""
    names = {name for needed in node.get("dependentRequired", {}).values() for name in needed}
    for part in (node.get("then"), node.get("else"), *node.get("dependentSchemas", {}).values()):
        if isinstance(part, dict):
            names |= {*part.get("properties", ()), *part.get("required", ())}
            if part.keys() & {*_COMBINING, "oneOf", *_CONDITIONS}:
                node.setdefault("additionalProperties", True)
    if not names <= node.get("properties", {}).keys():
        node.setdefault("additionalProperties", True)


def _list_fewer_properties(node: Schema) -> None:
    listed, required = node.get("properties", {}), set(node.get("required", ()))
    kept = set(
        sorted([*listed, *sorted(required - listed.keys())], key=lambda name: name not in required)[:MOST_PROPERTIES]
    )
    node["properties"] = {name: part for name, part in listed.items() if name in kept}
    node["required"] = sorted(required & kept)
    node["additionalProperties"] = True


def _hold_names(node: Schema, root: Schema) -> bool:
    """Replaces `propertyNames`, as in a dictionary with listed or patterned keys. Returns whether nothing was lost."""
    names = node.pop("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = target_of(names["$ref"], root)
    if isinstance(names, bool) or "string" not in types_of(names):
        return names is True
    limits: set[str] = names.keys() - {"type"}
    if not limits or node.get("properties") or node.get("patternProperties"):
        return not limits
    values, pattern = node.get("additionalProperties", True), _name_pattern(names)
    if listed := listed_strings(names, root):
        node |= {"properties": dict.fromkeys(listed, values), "additionalProperties": False}
        return limits in ({"enum"}, {"const"})
    if pattern is None:
        return False
    node |= {"patternProperties": {pattern: values}, "additionalProperties": False}
    return limits <= {"minLength", "maxLength"} or (limits == {"pattern"} and pattern == names["pattern"])


def _name_pattern(names: Schema) -> str | None:
    if "pattern" in names:
        return loosened(names["pattern"], inner_anchors=True)
    if "format" in names:
        return f"^(?:{FORMAT_PATTERNS[names['format']]})$"
    if names.keys() & {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def loosen_scalars(root: Schema, holds: Callable[[Schema], bool]) -> None:
    """Tries the limits of each string and number alone, and takes away the fewest that it must."""
    for node in nodes_of(root):
        if "pattern" in node and not holds(_scalar(node)):
            node["pattern"] = loosened(node["pattern"], inner_anchors=False)
        if len(node.get("pattern", "")) > LONGEST_PATTERN:
            del node["pattern"]
        if not (present := [keys for keys in _SCALAR_LIMITS if node.keys() & keys]) or holds(_scalar(node)):
            continue
        alone = next((keys for keys in present if holds(_scalar(node, without=keys))), None)
        for keys in [alone] if alone else present:
            for key in node.keys() & keys:
                del node[key]
            if holds(_scalar(node)):
                break


def _scalar(node: Schema, without: tuple[str, ...] = ()) -> Schema:
    wanted = {"type", *(key for keys in _SCALAR_LIMITS for key in keys)} - set(without)
    return {key: value for key, value in node.items() if key in wanted}


def _without(*keys: str) -> Callable[[Schema], None]:
    def drop(node: Schema) -> None:
        for key in keys:
            node.pop(key, None)

    return drop


def _without_property_counts(node: Schema) -> None:
    if node.pop("minProperties", 0) > len(node.get("properties", ())):
        node.setdefault("additionalProperties", True)
    node.pop("maxProperties", None)


def _without_name_patterns(node: Schema) -> None:
    if parts := node.pop("patternProperties", None):
        node["additionalProperties"] = {"anyOf": [*parts.values(), node.get("additionalProperties", True)]}


def _without_combinations(node: Schema) -> None:
    """Leaves each value to one schema. The others may ask for properties that it does not list."""
    combining = [key for key in _COMBINING if key in node]
    if node.keys() & {"properties", "items", "prefixItems", "enum", "const"}:
        _without(*combining)(node)
    elif combining:
        _without(*node.keys() - {combining[0], "$defs"})(node)
        if "allOf" in node:
            node["allOf"] = node["allOf"][:1]
    if "properties" in node:
        node.setdefault("additionalProperties", True)


# Each is applied to every part of a schema. The first ones cost the least to lose.
COARSER_STEPS: tuple[Callable[[Schema], None], ...] = (
    _without_property_counts,
    _without_name_patterns,
    _without("minItems", "maxItems"),
    _without("pattern", "multipleOf"),
    _without_combinations,
)


def coarser(root: Schema, steps: list[Callable[[Schema], None]]) -> Schema:
    copy: Schema = json.loads(json.dumps(root))
    for node in nodes_of(copy):
        for step in steps:
            step(node)
    return copy


def outline(root: Schema, depth: int) -> Schema:
    """Returns a small schema that has only the types, properties and short lists of values down to a depth."""
    written = count()

    def outlined(node: Any, levels: int, hops: int = 4) -> Schema:
        if not isinstance(node, dict) or next(written) > _MOST_OUTLINED:
            return {}
        kept = {"type": node["type"]} if "type" in node else {}
        if not node.keys() & {"properties", "required", "items"} and hops and levels:
            if "$ref" in node:
                return outlined(target_of(node["$ref"], root), levels, hops - 1) | kept
            if (branches := node.get("anyOf", node.get("oneOf"))) and not kept:
                return {"anyOf": [outlined(each, levels, hops - 1) for each in branches]}
        if (values := listed_strings(node, root)) and sum(map(len, values)) < LONGEST_PATTERN:
            return {"enum": values}
        if levels and "items" in node and "prefixItems" not in node:
            kept["items"] = outlined(node["items"], levels - 1)
        if levels and node.keys() & {"properties", "required"}:
            kept["properties"] = {name: outlined(part, levels - 1) for name, part in node.get("properties", {}).items()}
            kept["required"] = node.get("required", [])
            is_closed = node.get("additionalProperties") is False and "patternProperties" not in node
            kept["additionalProperties"] = not is_closed
        return kept

    return outlined(root, depth)
