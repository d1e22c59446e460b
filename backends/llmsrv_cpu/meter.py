"""The Meter protocol: the processor's ceilings, and a step's time by stage."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from timeit import timeit
from typing import TYPE_CHECKING

import numpy as np

from llmsrv.backend import Batch, Runner, RunnerOptions
from llmsrv.backend.meter import Loops
from llmsrv.graph import Graph
from llmsrv_cpu import _native

if TYPE_CHECKING:
    from llmsrv_cpu.backend import CpuBackend

_MULTIPLICATIONS_A_ROUND = 10_000


class CpuMeter:
    is_exact = True

    def __init__(self, backend: "CpuBackend", threads: int) -> None:
        self._backend, self._threads = backend, threads

    def loops(self, size: int) -> Loops:
        pool = ThreadPoolExecutor(self._threads)

        def on_all_threads(work: Callable[[int], int]) -> int:
            return sum(pool.map(work, range(self._threads)))

        shares = list(pool.map(lambda _: np.ones(size // self._threads, np.uint8), range(self._threads)))

        def read_share(rounds: int, way: int, thread: int) -> int:
            for _ in range(rounds):
                _native.read_lines(shares[thread], way)
            return rounds * shares[thread].nbytes

        def read(way: int, rounds: int) -> int:
            return on_all_threads(partial(read_share, rounds, way))

        def multiply(rounds: int) -> int:
            return on_all_threads(lambda _: _native.multiply_bytes(rounds * _MULTIPLICATIONS_A_ROUND))

        fastest = min(2 * [*range(_native.WAYS_TO_READ)], key=lambda way: timeit(partial(read, way, 1), number=1))
        return Loops(partial(read, fastest), {"int8": multiply})

    def compile(self, graph: Graph, options: RunnerOptions) -> Runner:
        self._runner = self._backend.compile(graph, replace(options, threads=self._threads))
        return self._runner

    def time_by_kernel(self, batch: Batch) -> dict[str, float]:
        return self._runner.time_by_stage(batch)
