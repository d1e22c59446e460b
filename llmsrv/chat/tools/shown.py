"""Gives a template the part of a tool's schema that it prints, and writes the rest as JSON into the descriptions."""

import json
from typing import Any

from llmsrv.chat.conversation import Schema, Tool
from llmsrv.chat.tools.flatten import flattened
from llmsrv.chat.tools.schema_traits import UNTYPED, Place, SchemaTraits, kind_of

_FOR_PROGRAMS = ("$schema", "$comment")


def shown_tool(tool: Tool, traits: SchemaTraits) -> Tool:
    """Gives a tool of which the template loses nothing. It is unchanged if the template prints schemas whole."""
    if not tool.parameters or traits.shows_all(bool(tool.parameters.get("properties"))):
        return tool
    kept, lost = _split({"properties": {}} | flattened(tool.parameters) | {"type": "object"}, (), "", traits)
    return Tool(tool.name, _with_note(tool.description, "Also in the schema of its arguments:", lost), kept)


def _split(node: Any, place: Place, name: str, traits: SchemaTraits) -> tuple[Schema, Schema]:
    """Gives what the template is to get of a subschema, and what neither that nor its description can show."""
    if not isinstance(node, dict):
        node = {} if node is True else {"not": {}}
    kept: Schema = {}
    lost: Schema = {}
    kind = kind_of(node)
    if traits.padding(place, kind) is None:
        kind = UNTYPED
    for keyword, value in node.items():
        if keyword == "type":
            if kind != UNTYPED:
                kept[keyword] = value
            if place and (kind == UNTYPED or not traits.shows_type(place, kind)):
                lost[keyword] = value
        elif (keyword, kind) == ("properties", "object") and _lists_properties(node, place, traits):
            kept[keyword], lost[keyword] = _split_properties(value, place, traits)
        elif (keyword, kind) == ("required", "object") and _lists_required(node, place, traits):
            kept[keyword] = [traits.shown_name(place, each) for each in value]
        elif (keyword, kind) == ("items", "array") and isinstance(value, dict) and traits.shows_within(place, "items"):
            kept[keyword], lost[keyword] = _split(value, (*place, "items"), "", traits)
        elif kind == kind_of(node) and traits.shows(place, node, keyword, value):
            kept[keyword] = value
        elif not _says_nothing(keyword, value, name):
            lost[keyword] = value
    lost = {keyword: value for keyword, value in lost.items() if value != {} or keyword not in kept}
    if lost and traits.shows(place, kept, "description", ""):
        kept["description"], lost = _with_note(kept.get("description", ""), "Schema:", lost), {}
    padding = traits.padding(place, kind) or {}
    return kept | {keyword: value for keyword, value in padding.items() if keyword not in kept}, lost


def _lists_properties(node: Schema, place: Place, traits: SchemaTraits) -> bool:
    return isinstance(node.get("properties"), dict) and traits.shows_within(place, "properties")


def _lists_required(node: Schema, place: Place, traits: SchemaTraits) -> bool:
    names = node["required"]
    if not isinstance(names, list) or not _lists_properties(node, place, traits) or not traits.shows_required(place):
        return False
    return all(
        isinstance(name, str) and name in node["properties"] and traits.shown_name(place, name) for name in names
    )


def _split_properties(properties: Schema, place: Place, traits: SchemaTraits) -> tuple[Schema, Schema]:
    kept: Schema = {}
    lost: Schema = {}
    for name, part in properties.items():
        if (shown_name := traits.shown_name(place, name)) is None:
            lost[name] = part
            continue
        kept[shown_name], rest = _split(part, (*place, "properties"), name, traits)
        if rest:
            lost[name] = rest
    return kept, lost


def _says_nothing(keyword: str, value: Any, name: str) -> bool:
    """Tells whether a keyword adds nothing to a list of named parameters."""
    if keyword == "title" and isinstance(value, str):
        return value.replace(" ", "").casefold() == name.replace("_", "").casefold()
    if keyword in ("additionalProperties", "nullable"):
        return value is False
    return keyword in _FOR_PROGRAMS or (keyword in ("required", "properties", "description") and not value)


def _with_note(description: str, label: str, lost: Schema) -> str:
    if not lost:
        return description
    note = f"{label} {json.dumps(lost, ensure_ascii=False)}"
    return f"{description} {note}" if description else note
