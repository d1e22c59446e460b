"""Turns blocks of ops into functions that add them to MLX's lazy graph."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from itertools import accumulate, groupby
from typing import assert_never

import mlx.core as mx
import numpy as np

from llmsrv.graph import INPUT, Act, Add, Attention, Block, Floats, Linear, Norm, Op, Rope, Rows, Weight
from llmsrv_mlx.elementwise import silu_times
from llmsrv_mlx.matrix import Matrix
from llmsrv_mlx.pool import Store
from llmsrv_mlx.repack import form_of
from llmsrv_mlx.step import Step

Values = dict[str, mx.array]
Instruction = Callable[[Values, Step], Sequence[mx.array]]
Function = Callable[[mx.array, Step], mx.array]


class Compiler:
    def __init__(self, dtype: mx.Dtype, workers: Executor) -> None:
        self._dtype = dtype
        self._workers = workers
        self._matrices: dict[tuple[Weight, ...], Matrix] = {}

    def block(self, ops: Block, stores: tuple[Store, Store] | None = None, window: int | None = None) -> Function:
        instructions = [([op.out for op in run], self._instruction(run, stores, window)) for run in _runs(ops)]
        result = ops[-1].out if ops else INPUT

        def function(x: mx.array, step: Step) -> mx.array:
            values = {INPUT: x}
            for names, instruction in instructions:
                values.update(zip(names, instruction(values, step), strict=True))
            return values[result]

        return function

    def _instruction(self, run: Sequence[Op], stores: tuple[Store, Store] | None, window: int | None) -> Instruction:
        match op := run[0]:
            case Rows():
                table = self._matrix(op.table)
                return lambda values, step: [table.rows(step.tokens)]
            case Norm():
                weight = self._vector(op.weight.to_floats())
                return lambda values, step: [mx.fast.rms_norm(values[op.x], weight, op.epsilon)]
            case Linear():
                return self._linears([each for each in run if isinstance(each, Linear)])
            case Rope():
                return lambda values, step: [step.rotate(values[op.x], op.rotation)]
            case Attention():
                assert stores, "attention needs a layer with a cache"
                return lambda values, step: [step.attend(op, values[op.q], values[op.k], values[op.v], stores, window)]
            case Act():
                return lambda values, step: [silu_times(values[op.gate], values[op.up])]
            case Add():
                return lambda values, step: [values[op.a] + values[op.b]]
            case _:
                assert_never(op)

    def _linears(self, ops: Sequence[Linear]) -> Instruction:
        matrix, source = self._matrix(*(op.weight for op in ops)), ops[0].x
        cuts = list(accumulate(op.weight.rows for op in ops[:-1]))
        biases = [op.bias.to_floats() if op.bias else np.zeros(op.weight.rows, np.float32) for op in ops]
        bias = self._vector(np.concatenate(biases)) if any(op.bias for op in ops) else None

        def project(values: Values, step: Step) -> Sequence[mx.array]:
            y = matrix.times(values[source])
            if bias is not None:
                y = y + bias
            return list(mx.split(y, cuts, axis=1)) if cuts else [y]

        return project

    def _matrix(self, *weights: Weight) -> Matrix:
        if weights not in self._matrices:  # tied embeddings are held once
            self._matrices[weights] = Matrix(weights, self._dtype, self._workers)
        return self._matrices[weights]

    def _vector(self, values: Floats) -> mx.array:
        vector = mx.array(values).astype(self._dtype)
        mx.eval(vector)  # another thread runs the steps, and cannot finish work that this one left lazy
        return vector


def _runs(ops: Block) -> Iterator[list[Op]]:
    """Each op alone, but for neighbouring Linears of one input and one form, such as Q, K and V."""
    for _, run in groupby(ops, lambda op: (op.x, form_of(op.weight)) if isinstance(op, Linear) else op.out):
        yield list(run)
