"""Packs a graph's ops as typed plain data, without the bytes of its weights.

msgspec cannot tell the dataclasses of a union apart, so each class of `ops` travels as a tagged struct of the same
fields. Weights and rotations are shared between ops, so they travel once, and ops have their numbers.
"""

import operator
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import cache, reduce
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin, get_type_hints

import msgspec
import numpy as np

from llmsrv.cluster.codec import MessageError, pack, unpack
from llmsrv.graph import Graph, Ints, Op, Rotation, Weight
from llmsrv.graph.ops import op_classes


class _Outline(NamedTuple):
    """Describes a weight without its bytes. It has at most one of the two orders."""

    name: str
    type: str
    shape: tuple[int, ...]
    row_list: Ints | None
    row_range: range | None
    factors: tuple[float, ...]


class _WeightNumber(msgspec.Struct, tag=True, array_like=True):
    number: Annotated[int, msgspec.Meta(ge=0)]


class _RotationNumber(msgspec.Struct, tag=True, array_like=True):
    number: Annotated[int, msgspec.Meta(ge=0)]


def pack_ops(graph: Graph) -> bytes:
    weights = {weight: number for number, weight in enumerate(graph.weights())}
    rotations: dict[Rotation, int] = {}

    def plain(part: object) -> object:
        if isinstance(part, Weight):
            return _WeightNumber(weights[part])
        if isinstance(part, Rotation):
            return _RotationNumber(rotations.setdefault(part, len(rotations)))
        kind: type = type(part)
        if names := _field_names(kind):
            return _struct_for(kind)(*(plain(getattr(part, name)) for name in names))
        return tuple(map(plain, part)) if isinstance(part, tuple) else part

    ops = plain(graph)
    return pack((list(map(_outline, weights)), list(rotations), ops))


def unpack_ops(packed: bytes, bytes_of: Callable[[int], Weight] | None = None) -> Graph:
    """Makes the graph again. `bytes_of` gives the stored rows for a weight's number; without it, it has only sizes."""
    kind = tuple[list[_Outline], list[Rotation], _struct_for(Graph)]  # type: ignore[misc, valid-type]
    outlines, rotations, ops = unpack(packed, kind, strict=False)  # a model's file may give 1 for true
    nothing = Weight("", "I8", (0, 0), np.empty((0, 0), np.uint8))
    weights = [_filled(each, bytes_of(number) if bytes_of else nothing) for number, each in enumerate(outlines)]

    def restored(part: Any) -> Any:
        if isinstance(part, _WeightNumber):
            return weights[part.number]
        if isinstance(part, _RotationNumber):
            return rotations[part.number]
        if isinstance(part, msgspec.Struct):
            original = type(part).original  # type: ignore[attr-defined]
            return original(**{name: restored(getattr(part, name)) for name in part.__struct_fields__})
        return tuple(map(restored, part)) if isinstance(part, tuple) else part

    try:
        graph: Graph = restored(ops)
    except IndexError as error:
        raise MessageError("an op names a weight or a rotation that its graph lacks") from error
    except (ValueError, ZeroDivisionError) as error:
        raise MessageError(f"an op does not fit its cache ({error})") from error
    return graph


def _outline(weight: Weight) -> _Outline:
    order = None if weight.recode else weight.row_order
    if isinstance(order, np.ndarray):
        rows = order.astype(np.int32, copy=False)
        return _Outline(weight.name, weight.type, weight.shape, rows, None, weight.factors)
    return _Outline(weight.name, weight.type, weight.shape, None, order, weight.factors)


def _filled(outline: _Outline, source: Weight) -> Weight:
    order = outline.row_range if outline.row_list is None else outline.row_list
    named = replace(source, name=outline.name, type=outline.type, shape=outline.shape)
    return replace(named, row_order=order, factors=outline.factors)


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    """Gives those of a dataclass or a named tuple, and none for any other type."""
    if is_dataclass(kind):
        return tuple(field.name for field in fields(kind))
    return getattr(kind, "_fields", ())


@cache
def _struct_for(kind: type) -> type[msgspec.Struct]:
    hints = get_type_hints(kind)
    members = [(name, _plain_type(hints[name])) for name in _field_names(kind)]
    return msgspec.defstruct(kind.__name__, members, tag=True, array_like=True, namespace={"original": kind})


def _plain_type(hint: Any) -> Any:
    if hint is Weight:
        return _WeightNumber
    if hint is Rotation:
        return _RotationNumber
    if hint is Op:
        return reduce(operator.or_, map(_struct_for, op_classes()))
    if get_origin(hint) in (Union, UnionType):
        return reduce(operator.or_, map(_plain_type, get_args(hint)))
    if get_origin(hint) is tuple:
        return tuple[tuple(map(_plain_type, get_args(hint)))]  # type: ignore[misc]
    return _struct_for(hint) if _field_names(hint) else hint
