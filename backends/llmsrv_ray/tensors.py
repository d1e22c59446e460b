"""A graph as it travels: its ops, with each weight's bytes named by their digest."""

import io
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from llmsrv.graph import Bytes, Graph, Ints, Origin, Weight


@dataclass(frozen=True)
class Tensor:
    digest: str
    rows: int
    row_bytes: int
    path: Path | None  # the front's file, if the bytes lie there as they are
    offset: int

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes


class _Slot(NamedTuple):
    number: int
    name: str
    type: str
    shape: tuple[int, ...]
    row_order: Ints | range | None


class Parcel(NamedTuple):
    ops: bytes
    tensors: list[Tensor]  # for each weight; several weights may be cut from one tensor


class Stock:
    """The front's weights. Each is read once for its digest, and again only if a worker lacks it."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._sources: dict[str, Weight] = {}

    def parcel(self, graph: Graph) -> Parcel:
        return Parcel(pack_ops(graph), [self._tensor(weight) for weight in graph.weights()])

    def chunks(self, tensor: Tensor) -> Iterator[bytes]:
        return (rows.tobytes() for _, rows in self._sources[tensor.digest].chunks())

    def _tensor(self, weight: Weight) -> Tensor:
        key = id(weight if weight.recode else weight.data)
        if key not in self._tensors:
            source = weight if weight.recode else stored(weight.data, weight.origin)
            origin = None if weight.recode else weight.origin
            place = (origin.path.absolute(), origin.offset) if origin else (None, 0)
            tensor = self._tensors[key] = Tensor(digest_of(source), source.rows, source.row_bytes, *place)
            self._sources[tensor.digest] = source
        return self._tensors[key]


def stored(data: Bytes, origin: Origin | None) -> Weight:
    return Weight("", "I8", data.shape, data, origin)


def digest_of(weight: Weight) -> str:
    digest = xxhash.xxh3_128()
    for _, rows in weight.chunks():
        digest.update(rows.data)
    return digest.hexdigest()


def pack_ops(graph: Graph) -> bytes:
    numbers = {weight: number for number, weight in enumerate(graph.weights())}

    class Packer(pickle.Pickler):
        def persistent_id(self, part: object) -> _Slot | None:
            if not isinstance(part, Weight):
                return None
            return _Slot(numbers[part], part.name, part.type, part.shape, None if part.recode else part.row_order)

    Packer(packed := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(graph)
    return packed.getvalue()


def unpack_ops(ops: bytes, bytes_of: Callable[[int], Weight] | None = None) -> Graph:
    """`bytes_of` gives the stored rows for a weight's number. Without it, the graph can only be measured."""
    weights: dict[int, Weight] = {}
    nothing = stored(np.empty((0, 0), np.uint8), None)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, slot: _Slot) -> Weight:
            number, name, kind, shape, row_order = slot
            if number not in weights:
                source = bytes_of(number) if bytes_of else nothing
                weights[number] = replace(source, name=name, type=kind, shape=shape, row_order=row_order)
            return weights[number]

    graph: Graph = Unpacker(io.BytesIO(ops)).load()
    return graph
