"""Chooses among the readings of values without quotes, such as 7 and "7", so that the whole call fits its schema."""

import json
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

from llmsrv.chat.calls.automaton import automaton_of
from llmsrv.chat.calls.lark import UnenforceableError
from llmsrv.chat.calls.reader import Emit
from llmsrv.chat.calls.shapes import fits, shapes_of
from llmsrv.chat.calls.string_limits import whole
from llmsrv.chat.conversation import Schema

_MOST_STEPS = 5000  # since this runs on the event loop
_LONGEST_MATCHED = 64
_BOUNDS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not Fraction(str(value)) % Fraction(str(step)),
}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}

_Picks = dict[int, str]  # the JSON of each open value, by its place


class _Open(NamedTuple):
    place: int
    readings: Sequence[str]


class Readings:
    """Passes one call's JSON on up to the first value that has several readings, and the rest when the call ends."""

    def __init__(self, schema: Schema, emit: Emit, may_misread: Callable[[Schema], bool]) -> None:
        self._schema, self._emit, self._may_misread = schema, emit, may_misread
        self._pieces: list[str] = []
        self._open: list[_Open] = []
        self._steps = 0

    @cached_property
    def _matters(self) -> bool:
        try:
            return self._may_misread(self._schema)
        except UnenforceableError:
            return False

    def add(self, text: str) -> None:
        self._pieces.append(text)
        if not self._open:
            self._emit(text)

    def add_one_of(self, readings: Sequence[str]) -> None:
        """Adds a value, given the JSON of each of its readings. The first is taken unless only another fits."""
        if len(readings) > 1 and self._matters:
            self._open.append(_Open(len(self._pieces), readings))
        self.add(readings[0])

    def close(self) -> None:
        if not self._open:
            return
        # No notation has NaN, so it can stand for an open value.
        places, waiting = {each.place for each in self._open}, iter(self._open)
        text = "".join("NaN" if place in places else piece for place, piece in enumerate(self._pieces))
        with suppress(UnenforceableError, ValueError, TypeError, ArithmeticError, RecursionError):
            if self._pick(json.loads("".join(self._pieces)), self._schema) is None:
                picks = self._pick(json.loads(text, parse_constant=lambda _: next(waiting)), self._schema) or {}
                self._pieces = [picks.get(place, piece) for place, piece in enumerate(self._pieces)]
        self._emit("".join(self._pieces[self._open[0].place :]))

    def _pick(self, value: Any, schema: Any) -> _Picks | None:
        """Picks readings under which a value fits, as far as is cheap to tell, or returns None if there are none."""
        if isinstance(value, _Open):
            fitting = (each for each in value.readings if self._pick(json.loads(each), schema) is not None)
            return next(({value.place: each} for each in fitting), None)
        shapes = shapes_of(schema, self._schema)
        self._steps += 1 + len(shapes)
        if self._steps > _MOST_STEPS:
            raise UnenforceableError("it has too many alternatives")
        for shape in shapes:
            if _is_within_limits(value, shape) and (picks := self._pick_all(_parts(value, shape))) is not None:
                return picks
        return None

    def _pick_all(self, parts: Iterable[tuple[Any, Any]]) -> _Picks | None:
        picks: _Picks = {}
        for value, schema in parts:
            if (found := self._pick(value, schema)) is None:
                return None
            picks |= found
        return picks


def _parts(value: Any, shape: Schema) -> Iterable[tuple[Any, Any]]:
    """Gives each member or item with its schema."""
    if isinstance(value, dict):
        listed, others = shape.get("properties", {}), shape.get("additionalProperties", True)
        if "const" in shape:
            listed = {name: {"const": part} for name, part in shape["const"].items()}
        return ((part, listed.get(name, "patternProperties" in shape or others)) for name, part in value.items())
    if isinstance(value, list):
        first = [{"const": item} for item in shape["const"]] if "const" in shape else shape.get("prefixItems", [])
        return ((item, first[at] if at < len(first) else shape.get("items", True)) for at, item in enumerate(value))
    return ()


def _is_within_limits(value: Any, shape: Schema) -> bool:
    kind = shape["type"]
    if not fits(value, [kind]):
        return False
    if "const" in shape:
        return len(value) == len(shape["const"]) if isinstance(value, list | dict) else bool(value == shape["const"])
    if kind in ("integer", "number"):
        return all(holds(value, shape[key]) for key, holds in _BOUNDS.items() if key in shape)
    if (size := _SIZES.get(kind)) and not shape.get(f"min{size}", 0) <= len(value) <= shape.get(f"max{size}", 2**63):
        return False
    if kind == "string" and shape.get("pattern") and len(value) <= _LONGEST_MATCHED:
        automaton = automaton_of(whole(shape["pattern"]))
        return automaton is None or automaton.matches(value)
    return kind != "object" or all(name in value for name in shape.get("required", ()))
