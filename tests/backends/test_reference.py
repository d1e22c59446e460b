"""The reference runs combinations of ops that no other backend has yet. These check it against closed forms."""

import numpy as np

from llmsrv.backend import RunnerOptions
from llmsrv.backend.reference.functions import softmax
from llmsrv.backend.reference.runner import ReferenceBackend
from llmsrv.backend.testing.conformance.trial import PAGES, hidden, one_layer, rows
from llmsrv.graph import INPUT, Attention, AttentionCache, CacheKind, CausalConv, Columns, KvFormat, Route, StateCache
from tests.synthetic import vector

X = np.random.default_rng(0).standard_normal((7, 24), np.float32)
F32 = KvFormat("f32", "f32")


def in_two_steps(graph):
    runner = ReferenceBackend().compile(graph, RunnerOptions(PAGES, F32))
    return runner, np.concatenate([hidden(runner, rows(X[:4])), hidden(runner, rows(X[4:], 4))])


def test_values_may_have_another_size_than_keys():
    parts = Columns("q", INPUT, 0, 10), Columns("k", INPUT, 10, 10), Columns("v", INPUT, 20, 4)
    graph = one_layer(24, *parts, Attention("y", "q", "k", "v", AttentionCache("kv", 1, 10, 4, None), 1, 0.5))
    runner, got = in_two_steps(graph)
    scores = np.where(np.tri(7), X[:, :10] @ X[:, 10:20].T / 2, -np.inf)
    np.testing.assert_allclose(got, softmax(scores) @ X[:, 20:], atol=1e-5)
    assert runner.export_kv(np.int32([0])).shape == (1, F32.cell_bytes(graph)) == (1, 4 * 14)


def test_a_convolution_runs_alone_and_keeps_its_last_inputs():
    weight = vector(np.random.default_rng(1), 3 * 24)
    runner, got = in_two_steps(one_layer(24, CausalConv("y", INPUT, StateCache("recent", 48), weight, 3)))
    taps = weight.to_floats().reshape(3, 24)
    expected = [np.convolve(X[:, channel], taps[::-1, channel])[:7] for channel in range(24)]
    np.testing.assert_allclose(got, np.transpose(expected), atol=1e-5)
    assert runner.export_kv(np.int32([0]), CacheKind.STATE).tobytes() == X[-2:].tobytes()


def test_routes_are_the_experts_numbers_and_then_their_weights():
    _, got = in_two_steps(one_layer(24, Route("y", INPUT, 2)))
    assert np.array_equal(got[:, :2], np.argsort(-X)[:, :2])
    np.testing.assert_allclose(got[:, 2:], softmax(np.sort(X)[:, :-3:-1]), atol=1e-6)
