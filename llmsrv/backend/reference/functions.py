"""The NumPy backend's functions of one row."""

import math
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from llmsrv.graph import Activation, Rotation
from llmsrv.graph.ops import SWIGLU_LIMIT, SWIGLU_SLOPE
from llmsrv.graph.weights import Floats

_erf = np.vectorize(math.erf, [np.float32])


def sigmoid(x: Floats) -> Floats:
    """Computes it in a form that cannot overflow."""
    return np.asarray((1 + np.tanh(x / 2)) / 2, np.float32)


def activate(function: Activation, gate: Floats, up: Floats | None = None) -> Floats:
    other = np.ones_like(gate) if up is None else up
    gate = np.repeat(gate, other.shape[-1] // gate.shape[-1], axis=-1)
    match function:
        case "silu":
            opened = gate * sigmoid(gate)
        case "gelu":
            opened = gate * (1 + _erf(gate / math.sqrt(2))) / 2
        case "gelu_tanh":
            opened = gate * sigmoid(np.float32(math.sqrt(8 / math.pi)) * (gate + np.float32(0.044715) * gate**3))
        case "sigmoid":
            opened = sigmoid(gate)
        case "clamped_swiglu":
            gate, other = np.minimum(gate, SWIGLU_LIMIT), np.clip(other, -SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
            opened = gate * sigmoid(np.float32(SWIGLU_SLOPE) * gate)
        case "softplus":
            opened = np.logaddexp(np.float32(0), gate)
        case "relu2":
            opened = np.square(np.maximum(gate, 0))
        case "identity":
            opened = gate
        case _:
            assert_never(function)
    return np.asarray(opened * other, np.float32)


def capped(x: Floats, cap: float | None) -> Floats:
    return np.asarray(cap * np.tanh(x / cap), np.float32) if cap else x


def softmax(x: Floats) -> Floats:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True), np.float32)


def rotate(x: Floats, positions: NDArray[np.integer], rotation: Rotation) -> Floats:
    half = len(rotation.frequencies)
    angles = rotation.angles(positions)[:, None]
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second, rest = np.split(x.reshape(len(x), -1, rotation.head_size), [half, 2 * half], axis=2)
    rotated: Floats = np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)
    return rotated.reshape(x.shape)
