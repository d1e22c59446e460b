"""Chains of elementwise ops, each of which MLX fuses into one kernel for any shape."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from llmsrv.graph import Activation, Rotation
from llmsrv.graph.ops import SWIGLU_LIMIT, SWIGLU_SLOPE

F16_MAX = 65504.0

_fused = partial(mx.compile, shapeless=True)

Binary = Callable[[mx.array, mx.array], mx.array]


def _in_f32(function: Binary) -> Binary:
    """Fuses a function with the widening of its inputs, since the product of two f16 values may pass that range."""
    fused: Binary = _fused(lambda first, second: function(first.astype(mx.float32), second.astype(mx.float32)))
    return fused


@_in_f32
def _silu_times(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * up


@_in_f32
def _gelu_times(gate: mx.array, up: mx.array) -> mx.array:
    return gate * (1 + mx.erf(gate * 0.5**0.5)) / 2 * up


@_in_f32
def _gelu_tanh_times(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate * (1.59576912 + 0.0713548163 * gate * gate)) * up


@_in_f32
def _sigmoid_times(gate: mx.array, up: mx.array) -> mx.array:
    return mx.sigmoid(gate) * up


@_in_f32
def _clamped_swiglu(gate: mx.array, up: mx.array) -> mx.array:
    gate = mx.minimum(gate, SWIGLU_LIMIT)
    return gate * mx.sigmoid(SWIGLU_SLOPE * gate) * (mx.clip(up, -SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


@_in_f32
def _softplus_times(gate: mx.array, up: mx.array) -> mx.array:
    return (mx.maximum(gate, 0) + mx.log1p(mx.exp(-mx.abs(gate)))) * up


@_in_f32
def _relu2_times(gate: mx.array, up: mx.array) -> mx.array:
    return mx.square(mx.maximum(gate, 0)) * up


def _times(gate: mx.array, up: mx.array) -> mx.array:
    return gate.astype(mx.float32) * up


ACTIVATIONS: dict[Activation, Binary] = {
    "silu": _silu_times,
    "gelu": _gelu_times,
    "gelu_tanh": _gelu_tanh_times,
    "sigmoid": _sigmoid_times,
    "clamped_swiglu": _clamped_swiglu,
    "softplus": _softplus_times,
    "relu2": _relu2_times,
    "identity": _times,
}


def as_wide_as(gate: mx.array, up: mx.array) -> mx.array:
    """Repeats each column of a gate for the run of columns that it serves, unless broadcasting does that."""
    return mx.repeat(gate, up.shape[-1] // gate.shape[-1], axis=-1) if 1 < gate.shape[-1] < up.shape[-1] else gate


def capped(x: mx.array, cap: float | None) -> mx.array:
    return cap * mx.tanh(x / cap) if cap else x


@_fused
def clipped(x: mx.array) -> mx.array:
    return mx.clip(x, -F16_MAX, F16_MAX)


@_fused
def finite(x: mx.array) -> mx.array:
    return mx.where(mx.isnan(x), 0, mx.clip(x, -F16_MAX, F16_MAX))


@_fused
def scaled(codes: mx.array, scales: mx.array) -> mx.array:
    return mx.clip(codes * scales, -F16_MAX, F16_MAX)


@_fused
def _mixed(first: mx.array, of_first: mx.array, second: mx.array, of_second: mx.array) -> mx.array:
    return (first * of_first + second * of_second).astype(first.dtype)


class RopeTable:
    """Applies rope, with one position for each row, or one on each axis.

    mx.fast.rope works out its angles in f32, which is off by 0.01 at position 130,000. These come from the host in
    f64, once for all layers, and still take one kernel.
    """

    def __init__(self, rotation: Rotation, positions: NDArray[np.integer]) -> None:
        self._head_size, self._half = rotation.head_size, len(rotation.frequencies)
        angles = rotation.angles(positions)[:, None]
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        self._of_first, self._of_second = (mx.array(np.stack(pair, axis=2)) for pair in ((cos, sin), (-sin, cos)))

    def __call__(self, x: mx.array) -> mx.array:
        rows, rope_dims = x.shape[0], 2 * self._half
        if rope_dims == self._head_size:
            return self._rotate(x).reshape(x.shape)
        front, rest = mx.split(x.reshape(rows, -1, self._head_size), [rope_dims], axis=2)
        return mx.concatenate([self._rotate(front).reshape(front.shape), rest], axis=2).reshape(x.shape)

    def _rotate(self, x: mx.array) -> mx.array:
        first, second = mx.split(x.reshape(x.shape[0], -1, 2, self._half), 2, axis=2)
        return _mixed(first, self._of_first, second, self._of_second)
