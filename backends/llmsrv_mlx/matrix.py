"""Weights on the device."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import mlx.core as mx
import numpy as np

from llmsrv.graph import Bytes, Weight
from llmsrv_mlx.device import is_gpu
from llmsrv_mlx.narrowing import ROOM, Bound, scaled_product
from llmsrv_mlx.repack import GROUP, Parts, form_of, layout, longest_row, repack

_PIECE_WEIGHTS = 1 << 19  # so that repacking works within a core's cache
_SHORTEST_ROW = 2.0**-8  # the weights of a shorter one are subnormal in f16


class Matrix:
    """Stacks weights of one form so that one matmul serves them all. They stay in f32 if f16 cannot hold them."""

    def __init__(self, weights: Sequence[Weight], dtype: mx.Dtype, workers: Executor) -> None:
        self._form, self._columns = form_of(weights[0]), weights[0].columns
        self._dtype = dtype
        parts, self._gain = self._repacked(weights, workers)
        if dtype == mx.float16 and (self._gain > ROOM or 0 < self._gain < _SHORTEST_ROW):
            self._dtype = mx.float32
            parts, _ = self._repacked(weights, workers)
        if self._form.mode != "dense":
            parts = (parts[0].view(np.uint32), *parts[1:])
        self._parts = [mx.array(part) for part in parts]

    def bound(self, of_x: Bound) -> Bound:
        """Bounds the product with x."""
        return of_x.projected(self._columns, self._gain)

    def times(self, x: mx.array, of_x: Bound) -> mx.array:
        """Multiplies x by the matrix. The product is in f16 only if its bound fits."""
        return self._in_range(self._product, x, of_x)

    def stacked(self, count: int) -> None:
        """Makes it `count` matrices, for `each_times`, or for `times` with that many matrices of inputs."""
        self._parts = [part.reshape(count, -1, part.shape[1]) for part in self._parts]
        mx.eval(self._parts)

    def each_times(self, x: mx.array, numbers: mx.array, of_x: Bound) -> mx.array:
        """Multiplies row i of x by matrix numbers[i]. The numbers rise, so that each matrix is read once."""
        return self._in_range(lambda narrow: self._each_product(narrow, numbers), x, of_x)

    def rows(self, tokens: mx.array) -> mx.array:
        mode, bits = self._form
        if mode == "dense":
            return self._parts[0][tokens]
        codes, scales, *biases = (part[tokens] for part in self._parts)
        return mx.dequantize(codes, scales, biases[0] if biases else None, GROUP, bits, mode, dtype=self._dtype)

    def _repacked(self, weights: Sequence[Weight], workers: Executor) -> tuple[Parts, float]:
        """Gives the parts, and a length that no row exceeds. Only f16 has a use for that."""
        is_half = self._dtype == mx.float16
        shapes = layout(self._form, self._columns, np.float16 if is_half else np.float32)
        parts = tuple(np.empty((sum(weight.rows for weight in weights), length), kind) for length, kind in shapes)

        def fill(weight: Weight, start: int, first: int, rows: Bytes) -> float:
            repacked = repack(weight.type, rows, weight.row_factors(slice(first, first + len(rows))))
            with np.errstate(over="ignore"):  # the length shows it
                for part, values in zip(parts, repacked, strict=True):
                    part[start + first :][: len(rows)] = values
                return longest_row(self._form, repacked) if is_half else math.inf

        start, piece, longest = 0, max(1, _PIECE_WEIGHTS // self._columns), 0.0
        for weight in weights:
            for first, rows in weight.chunks():
                pieces = range(0, len(rows), piece)
                for job in [workers.submit(fill, weight, start, first + at, rows[at:][:piece]) for at in pieces]:
                    longest = max(longest, job.result())
            start += weight.rows
        return parts, longest

    def _in_range(self, product: Callable[[mx.array], mx.array], x: mx.array, of_x: Bound) -> mx.array:
        if self._dtype == mx.float32 or self.bound(of_x).fits:
            return product(x.astype(self._dtype))
        return scaled_product(product, x, self._gain)

    def _product(self, x: mx.array) -> mx.array:
        mode, bits = self._form
        if mode == "dense":
            return x @ self._parts[0].swapaxes(-2, -1)
        codes, scales, *biases = self._parts
        return mx.quantized_matmul(x, codes, scales, biases[0] if biases else None, True, GROUP, bits, mode)

    def _each_product(self, x: mx.array, numbers: mx.array) -> mx.array:
        mode, bits = self._form
        if mode == "dense":
            dtype = self._dtype if is_gpu() else mx.float32  # which is all that MLX gathers on a processor
            matrices = self._parts[0].astype(dtype).swapaxes(1, 2)
            return mx.gather_mm(x[:, None].astype(dtype), matrices, None, numbers, sorted_indices=True)[:, 0].astype(
                x.dtype
            )
        codes, scales, *biases = self._parts
        form = True, GROUP, bits, mode
        return mx.gather_qmm(
            x[:, None], codes, scales, biases[0] if biases else None, None, numbers, *form, sorted_indices=True
        )[:, 0]
