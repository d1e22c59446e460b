"""Weights on the device."""

from collections.abc import Sequence
from concurrent.futures import Executor

import mlx.core as mx
import numpy as np

from llmsrv.graph import Bytes, Weight
from llmsrv_mlx.device import is_gpu
from llmsrv_mlx.repack import GROUP, form_of, layout, repack

_PIECE_WEIGHTS = 1 << 19  # so that repacking works within a core's cache


class Matrix:
    """Weights of one form, stacked so that one matmul serves them all."""

    def __init__(self, weights: Sequence[Weight], dtype: mx.Dtype, workers: Executor) -> None:
        self._form, columns = form_of(weights[0]), weights[0].columns
        self._dtype = dtype
        shapes = layout(self._form, columns, np.float16 if dtype == mx.float16 else np.float32)
        parts = [np.empty((sum(weight.rows for weight in weights), length), kind) for length, kind in shapes]

        def fill(kind: str, first: int, rows: Bytes) -> None:
            for part, values in zip(parts, repack(kind, rows), strict=True):
                part[first : first + len(rows)] = values

        start, piece = 0, max(1, _PIECE_WEIGHTS // columns)
        for weight in weights:
            for first, rows in weight.chunks():
                pieces = range(0, len(rows), piece)
                for job in [workers.submit(fill, weight.type, start + first + at, rows[at:][:piece]) for at in pieces]:
                    job.result()
            start += weight.rows
        if self._form.mode != "dense":
            parts[0] = parts[0].view(np.uint32)
        self._parts = [mx.array(part) for part in parts]

    def times(self, x: mx.array) -> mx.array:
        mode, bits = self._form
        if mode == "dense":
            return x @ self._parts[0].T
        codes, scales, *biases = self._parts
        return mx.quantized_matmul(x, codes, scales, biases[0] if biases else None, True, GROUP, bits, mode)

    def stacked(self, count: int) -> None:
        """Makes it `count` matrices, for `each_times`."""
        self._parts = [part.reshape(count, -1, part.shape[1]) for part in self._parts]
        mx.eval(self._parts)

    def each_times(self, x: mx.array, numbers: mx.array) -> mx.array:
        """Row i of x by matrix numbers[i]. The numbers rise, so that each matrix is read once."""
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

    def rows(self, tokens: mx.array) -> mx.array:
        mode, bits = self._form
        if mode == "dense":
            return self._parts[0][tokens]
        codes, scales, *biases = (part[tokens] for part in self._parts)
        return mx.dequantize(codes, scales, biases[0] if biases else None, GROUP, bits, mode, dtype=self._dtype)
