"""Recurrent states on the device, in the neutral layout."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from llmsrv.backend import Move
from llmsrv.graph import Bytes, Graph, Ints, StateCache
from llmsrv_cupy.device import NULL, THREADS, Gpu, Launch, Pointer
from llmsrv_cupy.sources import ROWWISE, Module
from llmsrv_cupy.weights import ceil_div


def convolution_module(taps: int) -> Module:
    return Module("convolution.cu", (f"TAPS={taps}",))


def delta_module(key_size: int) -> Module:
    return Module("delta.cu", (f"KEY_SIZE={key_size}",))


def mamba_module(state_size: int) -> Module:
    return Module("mamba.cu", (f"STATE_SIZE={state_size}",))


class States:
    def __init__(self, gpu: Gpu, graph: Graph, count: int) -> None:
        self._gpu = gpu
        *offsets, self.floats = accumulate((cache.floats for cache in graph.recurrent), initial=0)
        self._offsets = dict(zip(graph.recurrent, offsets, strict=True))
        self._base = gpu.allocate(4 * self.floats * count) if self.floats else NULL
        self._copy = gpu.kernel(ROWWISE, "copy_floats") if self.floats else None

    def address(self, cache: StateCache) -> Pointer:
        """Gives the place of a cache's floats in the first cell."""
        return self._base + 4 * self._offsets[cache]

    def moves(self, moves: Sequence[Move]) -> list[Launch]:
        grid = (min(ceil_div(self.floats, THREADS), 8 * self._gpu.card.multiprocessors),)
        return [
            self._copy.over(grid, self._at(move.source + offset), self.floats, self._at(move.target + offset))
            for move in moves
            for offset in range(move.length)
            if self._copy
        ]

    def read(self, cells: Ints) -> Bytes:
        data = np.empty((len(cells), 4 * self.floats), np.uint8)
        for cell, row in zip(cells.tolist() if self.floats else (), data, strict=False):
            self._gpu.download(row, self._at(cell))
        self._gpu.wait()
        return data

    def write(self, cells: Ints, data: Bytes) -> None:
        for cell, row in zip(cells.tolist() if self.floats else (), data, strict=False):
            self._gpu.write(self._at(cell), row)

    def _at(self, cell: int) -> Pointer:
        return self._base + 4 * self.floats * cell
