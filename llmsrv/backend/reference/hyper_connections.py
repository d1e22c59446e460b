"""The NumPy backend's hyper-connections."""

import numpy as np

from llmsrv.backend.reference.functions import sigmoid, softmax
from llmsrv.graph import CollapseStreams, ExpandStreams, Floats


def collapse_streams(op: CollapseStreams, x: Floats, mixes: Floats) -> Floats:
    shares = sigmoid(_scaled(op, mixes)[:, : op.streams]) + np.float32(op.epsilon)
    collapsed: Floats = np.einsum("ts,tsd->td", shares, _apart(x, op.streams))
    return collapsed


def expand_streams(op: ExpandStreams, x: Floats, update: Floats, mixes: Floats) -> Floats:
    count, epsilon = op.streams, np.float32(op.epsilon)
    _, gates, matrix = np.split(_scaled(op, mixes), [count, 2 * count], axis=1)
    matrix = softmax(_apart(matrix, count)) + epsilon
    for axis in [1, *[2, 1] * (op.iterations - 1)]:
        matrix = matrix / (matrix.sum(axis=axis, keepdims=True) + epsilon)
    mixed = np.einsum("tsn,tsd->tnd", matrix, _apart(x, count))
    expanded: Floats = mixed + 2 * sigmoid(gates)[:, :, None] * update[:, None]
    return expanded.reshape(x.shape)


def _scaled(op: CollapseStreams | ExpandStreams, mixes: Floats) -> Floats:
    return mixes * op.scales.to_floats() + op.bias.to_floats()


def _apart(x: Floats, count: int) -> Floats:
    return x.reshape(len(x), count, x.shape[1] // count)
