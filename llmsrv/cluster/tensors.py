"""Readies a graph to travel: its ops, with each weight's bytes named by their digest."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import xxhash

from llmsrv.cluster.graph_codec import pack_ops
from llmsrv.graph import Bytes, Graph, Origin, Weight


@dataclass(frozen=True)
class Tensor:
    digest: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]  # it names a file in the cache
    rows: int
    row_bytes: int
    path: Path | None  # the front's file, if the bytes lie there as they are
    offset: int

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes


class Parcel(NamedTuple):
    ops: bytes
    tensors: list[Tensor]  # for each weight; several weights may be cut from one tensor


class Stock:
    """Holds the front's weights. Each is read once for its digest, and again only if a worker lacks it."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._sources: dict[str, Weight] = {}

    def parcel(self, graph: Graph) -> Parcel:
        return Parcel(pack_ops(graph), [self._tensor(weight) for weight in graph.weights()])

    def chunks(self, tensor: Tensor) -> Iterator[Bytes]:
        return (rows.view(np.uint8).reshape(-1) for _, rows in self._sources[tensor.digest].chunks())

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
