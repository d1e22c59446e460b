"""The two launches that add the adapters' products to a matmul's, and the scales that tell them which rows to take."""

from collections.abc import Callable

import numpy as np

from llmsrv.graph import Floats, Ints
from llmsrv.graph.passes import Lowered, Matmul
from llmsrv_cupy.buffers import Value
from llmsrv_cupy.device import NULL, THREADS, Gpu, Launch, Pointer
from llmsrv_cupy.micro_batches import MicroBatch, padded
from llmsrv_cupy.sources import Module
from llmsrv_cupy.step import Step
from llmsrv_cupy.weights import LowRanks, Matrix, Weights, ceil_div

MODULE = Module("adapters.cu")


class Adapters:
    """Holds the scales of one micro-batch's rows on the device."""

    def __init__(self, gpu: Gpu, lowered: Lowered, capacity: int) -> None:
        self._gpu = gpu
        matmuls = [op for op in lowered.instructions if isinstance(op, Matmul)]
        self._count = max((term.adapter + 1 for op in matmuls for term in op.adapters), default=0)
        self._scales = gpu.allocate(4 * capacity * self._count) if self._count else NULL

    def send(self, step: Step, scales: Floats | None, within: MicroBatch) -> None:
        if not self._count:
            return
        own = np.zeros((padded(within.rows), self._count), np.float32)
        if scales is not None:
            given = scales[within.first : within.first + within.rows, : self._count]
            own[: within.rows, : given.shape[1]] = given
        step.send(self._scales, own)

    def launchers(
        self, weights: Weights, op: Matmul, x: Value, out: Pointer, reduced: Pointer, *, selected: bool
    ) -> list[Callable[[Pointer, int], Launch]]:
        """`reduced` is scratch for all ranks of each row. A table of `selected` rows starts with their numbers."""
        matrix, terms = Matrix.of(op), _terms(op)
        term_of = np.arange(len(terms), dtype=np.int32).repeat([term.rank for term in op.adapters])
        ranks, described = len(term_of), self._gpu.constant(np.concatenate([terms.ravel(), term_of]))
        a = weights[LowRanks(op.adapters)]
        b = a + 4 * ranks * x.width
        reduce, add = (self._gpu.kernel(MODULE, name) for name in ("reduce_rows", "add_products"))

        def scales(table: Pointer) -> tuple[Pointer, int, Pointer]:
            return self._scales, self._count, table if selected else NULL

        def reduce_launcher(table: Pointer, rows: int) -> Launch:
            given = *x.view, x.width, a, described + terms.nbytes, described, ranks
            return reduce.over((rows, ceil_div(ranks, THREADS // 32)), *given, *scales(table), reduced)

        def add_launcher(table: Pointer, rows: int) -> Launch:
            given = reduced, ranks, b, described, len(terms)
            return add.over((rows, ceil_div(matrix.outputs, THREADS)), *given, *scales(table), out, matrix.outputs)

        return [reduce_launcher, add_launcher]


def _terms(op: Matmul) -> Ints:
    """Gives the words of a Term of kernels/adapters.cu for each adapter of each projection."""
    terms, first_rank, first_b = [], 0, 0
    for part, linear in enumerate(op.linears):
        columns = Matrix.of(op).placement(part)[1], linear.weight.rows
        for term in linear.adapters:
            factor = int(np.float32(term.factor).view(np.int32))
            terms.append((term.adapter, first_rank, term.rank, *columns, first_b, factor))
            first_rank, first_b = first_rank + term.rank, first_b + term.rank * term.b.rows
    return np.array(terms, np.int32)
