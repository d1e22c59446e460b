"""A mixture of experts. Tokens are sorted by expert, so that each expert's weights are read once for all of its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import mlx.core as mx
import numpy as np

from llmsrv.graph import Affine, Floats
from llmsrv.graph.ops import LEAST_ROUTED_WEIGHT
from llmsrv.graph.passes import MixtureOfExperts
from llmsrv_mlx.elementwise import ACTIVATIONS
from llmsrv_mlx.matrix import Matrix
from llmsrv_mlx.narrowing import UNBOUNDED, Bound


class Mixture:
    def __init__(
        self,
        op: MixtureOfExperts,
        of_x: Bound,
        dtype: mx.Dtype,
        workers: Executor,
        upload: Callable[[Floats], mx.array],
    ) -> None:
        def stack(affines: Sequence[Affine], bound: Bound) -> Callable[[mx.array, mx.array], mx.array]:
            matrices = Matrix([affine.weight for affine in affines], dtype, workers)
            matrices.stacked(len(affines))
            if not any(affine.bias for affine in affines):
                return lambda x, numbers: matrices.each_times(x, numbers, bound)
            biases = upload(np.stack([bias_of(affine) for affine in affines]))
            return lambda x, numbers: matrices.each_times(x, numbers, bound) + biases[numbers]

        self._route, self._activation = op.route, ACTIVATIONS[op.ffn.function]
        *firsts, downs = zip(*(expert.affines for expert in op.ffn.experts), strict=True)
        self._firsts, self._down = [stack(affines, of_x) for affines in firsts], stack(downs, UNBOUNDED)
        self._one = upload(np.ones(1, np.float32))  # stands for `up`, if that takes the place of the gate
        self._gains = upload(op.route.gains.to_floats()) if op.route.gains else None
        self._bias = upload(op.route.bias.to_floats()) if op.route.bias else None

    def _by_softmax(self, scores: mx.array) -> tuple[mx.array, mx.array]:
        chosen = mx.argsort(-scores, axis=1)[:, : self._route.used]
        if self._route.renormalized:
            return chosen, mx.softmax(mx.take_along_axis(scores, chosen, axis=1), axis=1)
        return chosen, mx.take_along_axis(mx.softmax(scores, axis=1), chosen, axis=1)

    def _by_sigmoid(self, scores: mx.array) -> tuple[mx.array, mx.array]:
        op, weights = self._route, mx.sigmoid(scores)
        ranks = weights if self._bias is None else weights + self._bias
        if op.groups > 1:
            grouped = ranks.reshape(ranks.shape[0], op.groups, -1)
            places = mx.argsort(mx.argsort(-mx.sort(grouped, axis=2)[..., -2:].sum(axis=2), axis=1), axis=1)
            ranks = mx.where(places[..., None] < op.used_groups, grouped, -mx.inf).reshape(ranks.shape)
        chosen = mx.argsort(-ranks, axis=1)[:, : op.used]
        shares = mx.take_along_axis(weights, chosen, axis=1)
        return chosen, shares / (shares.sum(axis=1, keepdims=True) + LEAST_ROUTED_WEIGHT) if op.renormalized else shares

    def __call__(self, x: mx.array, scores: mx.array) -> mx.array:
        op = self._route
        chosen, shares = (self._by_sigmoid if op.gating == "sigmoid" else self._by_softmax)(scores.astype(mx.float32))
        if self._gains is not None:
            shares = shares * self._gains[chosen]
        order = mx.argsort(chosen.flatten())
        numbers, inputs = chosen.flatten()[order], x[order // op.used]
        gate, up, *_ = *(first(inputs, numbers) for first in self._firsts), self._one
        results = self._down(self._activation(gate, up), numbers)
        by_token = results[mx.argsort(order)].reshape(x.shape[0], op.used, -1)
        return (by_token * shares[..., None]).sum(axis=1)


def bias_of(affine: Affine) -> Floats:
    return affine.bias.to_floats() if affine.bias else np.zeros(affine.weight.rows, np.float32)
