"""Schemas as Pydantic, zod and MCP servers write them, each with a value that fits."""

import datetime as dt
import enum
import ipaddress
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic as p

ID = "123e4567-e89b-42d3-a456-426614174000"


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(p.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(p.BaseModel):
    kind: Literal["dog", "pup"]
    tricks: list[str] = []


class Tree(p.BaseModel):
    kids: list["Tree"] = []
    tags: set[int] = set()


class Leaf(p.BaseModel):
    op: Literal["leaf"]


class Pair(p.BaseModel):
    left: Annotated["Leaf | Pair", p.Field(discriminator="op")]
    op: Literal["pair"]


class Point(NamedTuple):
    x: int
    y: float


Pet = Annotated[Cat | Dog, p.Field(discriminator="kind")]
Email = Annotated[str, p.WithJsonSchema({"type": "string", "format": "email"})]

# A field's type, a value, and whether a grammar holds all of it.
_FIELDS = {
    "set": (set[int], [1, 2], False),
    "frozenset of an enum": (frozenset[Colour], ["blue", "red"], False),
    "optional set": (set[str] | None, ["a"], False),
    "set of tuples": (set[tuple[int, bool]], [[1, True]], False),
    "decimal": (Decimal, "1.50", None),
    "money": (Annotated[Decimal, p.Field(max_digits=5, decimal_places=2, ge=0)], "12.50", None),
    "path": (Path, "/a/b", True),
    "file": (p.FilePath, "a.txt", True),
    "uuid": (UUID, ID, True),
    "uuid4": (p.UUID4, ID, True),
    "email": (Email, "a@example.org", True),
    "url": (p.HttpUrl, "https://example.org/a", True),
    "secret": (p.SecretStr, "x", True),
    "bytes": (bytes, "x", True),
    "address": (p.IPvAnyAddress, "10.0.0.1", True),
    "ipv6": (ipaddress.IPv6Address, "fe80::1", True),
    "network": (ipaddress.IPv4Network, "10.0.0.0/8", True),
    "date": (dt.date, "2024-02-29", True),
    "datetime": (dt.datetime, "2024-01-31T23:59:00Z", True),
    "timedelta": (dt.timedelta, "P1DT2H", True),
    "discriminated union": (Pet, {"kind": "cat", "lives": 9}, True),
    "list of unions": (list[Pet], [{"kind": "pup"}], True),
    "plain union": (Cat | Dog | None, {"lives": 1}, True),
    "recursive union": (Pair, {"left": {"op": "leaf"}, "op": "pair"}, True),
    "recursive": (Tree, {"kids": [{"tags": [1]}]}, False),
    "enum keys": (dict[Colour, int], {"red": 1}, True),
    "literal keys": (dict[Literal["a", "b"], bool], {"b": True}, True),
    "patterned keys": (dict[Annotated[str, p.Field(pattern="^[a-z]+$")], int], {"ab": 1}, True),
    "short keys": (dict[Annotated[str, p.Field(max_length=2)], int], {"ab": 1}, True),
    "uuid keys": (dict[UUID, int], {ID: 1}, False),
    "dict of two": (Annotated[dict[str, int], p.Field(min_length=2, max_length=3)], {"a": 1, "b": 2}, False),
    "any": (dict[str, Any], {"a": [None]}, True),
    "tuple": (tuple[int, str], [1, "a"], True),
    "long tuple": (tuple[int, ...], [1, 2, 3], True),
    "named tuple": (Point, [1, 2.5], True),
    "cents": (Annotated[float, p.Field(multiple_of=0.01, gt=0, lt=10)], 0.07, True),
    "word": (Annotated[str, p.Field(pattern=r"\ba\b")], "b a", False),
    "text or count": (Annotated[int, p.Field(ge=10)] | str, 12, None),
}

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
AB = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
_PARTS = {
    "look-ahead": (STRING | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z]+\.[a-z]{2,}$"}, "a@b.cd"),
    "password": (STRING | {"pattern": r"^(?=.*\d)(?=.*[a-z]).{2,4}$"}, "a1"),
    "backreference": (STRING | {"pattern": r"^([ab])\1$"}, "aa"),
    "anchors in branches": (STRING | {"pattern": "^a$|^[0-9]+$"}, "a"),
    "draft 7 tuple": ({"type": "array", "items": [STRING, INTEGER], "additionalItems": False}, ["a", 1]),
    "record": ({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "required": ["a"]}, {"a": 1}),
    "undefined": ({"anyOf": [{"not": {}}, STRING]}, "a"),
    "never": ({"type": "object", "properties": {"a": {"not": {}}, "b": INTEGER}}, {"b": 1}),
    "intersection": ({"allOf": [AB | {"required": ["a"]}, {"properties": {"b": {"minimum": 5}}}]}, {"a": 1, "b": 5}),
    "either property": (AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}),
    "overlap": ({"oneOf": [INTEGER | {"maximum": 5}, INTEGER | {"minimum": 3}]}, 9),
    "condition": (AB | {"if": {"required": ["a"]}, "then": {"required": ["c"]}}, {"a": 1, "c": 2}),
    "dependencies": (AB | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}),
    "not": ({"enum": ["a", "b", "c"], "not": {"const": "b"}}, "c"),
    "contains": ({"type": "array", "items": {"enum": [1, 2]}, "contains": {"const": 2}, "maxItems": 2}, [1, 2]),
    "unevaluated": ({"allOf": [AB], "unevaluatedProperties": False}, {"a": 1}),
    "some properties": (AB | {"minProperties": 1, "maxProperties": 2}, {"b": 1}),
    "overlapping names": ({"type": "object", "patternProperties": {"a": INTEGER, "b": {"minimum": 1}}}, {"ab": 1}),
    "anchor": ({"$ref": "#n", "$defs": {"n": INTEGER | {"$anchor": "n", "minimum": 3}}}, 4),
    "limited enum": (STRING | {"enum": ["a", "bb"], "minLength": 2}, "bb"),
    "large number": (INTEGER | {"minimum": 2**60}, 2**61),
}


def _of_field(kind):
    return p.create_model("Arguments", a=(kind, ...)).model_json_schema()


def _of_part(part):
    return {"type": "object", "properties": {"a": part}, "required": ["a"], "additionalProperties": False}


# The schema, a value, and whether a grammar holds all of it; None if that depends on the syntax or a version.
SCHEMAS = {name: (_of_field(kind), {"a": value}, is_held) for name, (kind, value, is_held) in _FIELDS.items()}
SCHEMAS |= {name: (_of_part(part), {"a": value}, None) for name, (part, value) in _PARTS.items()}
