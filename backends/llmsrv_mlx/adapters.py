"""Adds an adapter's product to the rows that use it."""

from typing import NamedTuple

import mlx.core as mx

from llmsrv_mlx.narrowing import Bound
from llmsrv_mlx.step import Step


class Term(NamedTuple):
    adapter: int
    a: mx.array  # both are in f32, since no bound is known for their products
    b: mx.array
    factor: float
    columns: slice  # of the matmul's result


def adapted(terms: list[Term], x: mx.array, y: mx.array, of_y: Bound, step: Step, *, selected: bool) -> mx.array:
    """Adds to y in place, and keeps it within its bound, so that no type changes for the rows without adapters."""
    for term in terms:
        if used := step.rows_using(term.adapter, selected=selected):
            rows, scales = used
            reduced = x[rows].astype(mx.float32) @ term.a.T * (scales * term.factor)
            sums = y[rows, term.columns].astype(mx.float32) + reduced @ term.b.T
            y[rows, term.columns] = mx.clip(sums, -of_y.peak, of_y.peak).astype(y.dtype)
    return y
