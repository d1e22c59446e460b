"""Every backend against the NumPy reference, op by op and then whole."""

import numpy as np
import pytest

from llmsrv.graph import (
    INPUT,
    Act,
    Add,
    Attention,
    AttentionCache,
    Batch,
    Graph,
    KvFormat,
    Layer,
    Linear,
    Move,
    Norm,
    Rope,
    Rows,
    RunnerOptions,
    Span,
    Want,
    Weight,
    cells_of,
)
from llmsrv.graph.reference import ReferenceBackend
from tests.synthetic import FLOAT_TYPES, WEIGHT_TYPES, matrix, rotation, transformer, vector

PAGES = 48
TABLE = np.random.default_rng(0).permutation(PAGES).tolist()
KV_FORMATS = [KvFormat("f16", "f16"), KvFormat("f32", "f32"), KvFormat("q8_0", "q8_0"), KvFormat("q8_0", "f16")]


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def both(backend, graph, kv_format=KV_FORMATS[0]):
    options = RunnerOptions(PAGES, kv_format, threads=2)
    return backend.compile(graph, options), ReferenceBackend().compile(graph, options)


def one_layer(width, *ops, cache=None):
    return Graph(width, (), (Layer(ops, cache),), ())


def rows(x, position=0):
    return Batch(spans=[Span(position, len(x), TABLE)], hidden=x)


def assert_close(got, want, tolerance):
    """The worst error, relative to the size of a typical value."""
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= tolerance * np.sqrt(np.square(want).mean())


def assert_same_hidden(runners, batch, tolerance=2e-5):
    assert_close(*(runner.start(batch).collect().hidden for runner in runners), tolerance)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("kind", WEIGHT_TYPES)
def test_rows(backend, rng, kind):
    graph = Graph(512, (Rows("x", matrix(rng, 70, 512, kind)),), (), ())
    assert_same_hidden(both(backend, graph), Batch(list(range(70)), [Span(0, 70, TABLE)]), 1e-6)


@pytest.mark.parametrize("kind", WEIGHT_TYPES)
def test_linear_on_inputs_that_survive_quantizing(backend, rng, kind):
    runners = both(backend, one_layer(512, Linear("y", INPUT, matrix(rng, 70, 512, kind), vector(rng, 70))))
    for count in (1, 2, 3, 4, 5, 6, 7, 101):
        codes = rng.integers(-127, 128, (count, 16, 32))
        codes[:, :, 0] = 127
        codes[:, 3], codes[:, 4] = 127, -127  # sums as large as they get
        x = codes * 2.0 ** rng.integers(-9, -5, (count, 16, 1))
        assert_same_hidden(runners, rows(x.reshape(count, 512).astype(np.float32)))


@pytest.mark.parametrize("kind", WEIGHT_TYPES)
def test_linear_keeps_small_inputs_beside_an_outlier(backend, rng, kind):
    weight = matrix(rng, 64, 256, kind)
    x = normal(rng, 5, 256)
    spiked = x.copy()
    x[:, :32] = spiked[:, :32] = 0
    spiked[:, 0] = 1000
    runner = both(backend, one_layer(256, Linear("y", INPUT, weight)))[0]
    got = runner.start(rows(spiked)).collect().hidden - 1000 * weight.to_floats()[:, 0]
    assert_close(got, x @ weight.to_floats().T, 0.1)  # one scale for the whole token errs by about 3


@pytest.mark.parametrize(("kind", "columns"), [("F32", 7), ("F16", 100), ("BF16", 33), ("Q8_0", 96), ("Q4_0", 32)])
def test_linear_of_awkward_width(backend, rng, kind, columns):
    graph = one_layer(columns, Linear("y", INPUT, matrix(rng, 3, columns, kind)))
    assert_same_hidden(both(backend, graph), rows(normal(rng, 9, columns)), 2e-5 if kind in FLOAT_TYPES else 0.03)


def test_linear_follows_row_order(backend, rng):
    stored = matrix(rng, 64, 32)
    weight = Weight("w", "F32", stored.shape, stored.data, row_order=rng.permutation(64).astype(np.int32))
    x = normal(rng, 2, 32)
    for runner in both(backend, one_layer(32, Linear("y", INPUT, weight))):
        assert_close(runner.start(rows(x)).collect().hidden, x @ stored.to_floats()[weight.row_order].T, 2e-5)


@pytest.mark.parametrize("width", [8, 100, 576])
def test_norm(backend, rng, width):
    x = normal(rng, 9, width) * np.float32([[1e-4], [1], [0]]).repeat(3, axis=0)
    assert_same_hidden(both(backend, one_layer(width, Norm("y", INPUT, vector(rng, width), 1e-5))), rows(x))


@pytest.mark.parametrize(("size", "turned"), [(64, 64), (100, 100), (64, 16)])
def test_rope(backend, rng, size, turned):
    runners = both(backend, one_layer(3 * size, Rope("y", INPUT, rotation(size, turned))))
    far = Span(130_000, 3, [0] * 8200)
    assert_same_hidden(runners, Batch(spans=[Span(0, 4, TABLE), far], hidden=normal(rng, 7, 3 * size)))


def test_act_over_the_whole_range(backend):
    x = np.float32([[-1e4, -90, -20, -3, -1e-3, 0, 1e-3, 0.7, 5, 90, 1e4]])
    got, want = (r.start(rows(x)).collect().hidden for r in both(backend, one_layer(11, Act("y", INPUT, INPUT))))
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def test_values_with_several_readers(backend, rng):
    """Nothing here may be fused away."""
    ops = (
        Linear("gate", INPUT, matrix(rng, 40, 40)),
        Linear("up", INPUT, matrix(rng, 40, 40), vector(rng, 40)),
        Act("gated", "gate", "up"),
        Add("sum", "gated", "up"),
        Linear("a", "sum", matrix(rng, 40, 40)),
        Linear("b", "sum", matrix(rng, 40, 40)),
        Add("both", "a", "b"),
        Add("twice", "both", "both"),
    )
    assert_same_hidden(both(backend, one_layer(40, *ops)), rows(normal(rng, 13, 40)))


def attention_graph(heads, kv_heads, size, window=None):
    """Keys and values are copies of inputs, so that every backend rounds the same numbers into its cache."""
    q_width, kv_width = heads * size, kv_heads * size
    picks = np.split(np.eye(q_width + 2 * kv_width), [q_width, q_width + kv_width])
    ops = [Linear(name, INPUT, Weight.from_floats(name, pick)) for name, pick in zip("qkv", picks, strict=True)]
    cache = AttentionCache(kv_heads, size, rotation(size), window)
    return one_layer(q_width + 2 * kv_width, *ops, Attention("y", "q", "k", "v", heads, 2 * size**-0.5), cache=cache)


def poison(runner, graph, kv_format):
    cells = np.arange(PAGES * 16, dtype=np.int32)
    runner.import_kv(cells, np.full((len(cells), kv_format.cell_bytes(graph)), 0xFF, np.uint8))  # NaN in every type


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "kv_format"),
    [
        *((6, 2, 64, None, kv_format) for kv_format in KV_FORMATS),
        (2, 2, 20, None, KV_FORMATS[0]),
        (7, 1, 80, None, KV_FORMATS[0]),
        (50, 1, 8, None, KV_FORMATS[0]),
        *((2, 2, 32, window, KV_FORMATS[0]) for window in (1, 3, 40, 300)),
    ],
)
def test_attention_over_pages_that_held_nan(backend, rng, heads, kv_heads, size, window, kv_format):
    graph = attention_graph(heads, kv_heads, size, window)
    runners = both(backend, graph, kv_format)
    poison(runners[0], graph, kv_format)
    position = 0
    for step, length in enumerate((1, 5, 249, 2, 1, 260, 1, 3)):
        spans = [Span(position, length, TABLE[:40]), Span(3 * step, 3, TABLE[40:])]
        tolerance = 5e-3 if "q8_0" in (kv_format.keys, kv_format.values) else 5e-5  # a tie may round either way
        assert_same_hidden(runners, Batch(spans=spans, hidden=normal(rng, length + 3, graph.width)), tolerance)
        position += length


def test_keys_beyond_f16_stay_finite(backend, rng):
    graph = attention_graph(1, 1, 32)
    x = normal(rng, 3, graph.width)
    x[0, [40, 70]] = 1e6
    assert_same_hidden(both(backend, graph), rows(x))


@pytest.mark.parametrize("kv_format", KV_FORMATS)
def test_kv_travels_between_backends_and_pages(backend, rng, kv_format):
    graph = attention_graph(4, 2, 32)
    ours, reference = both(backend, graph, kv_format)
    reference.start(rows(normal(rng, 37, graph.width))).collect()
    data = reference.export_kv(cells_of(TABLE, 0, 37))
    assert data.shape == (37, kv_format.cell_bytes(graph))
    ours.import_kv(cells_of(TABLE, 0, 37), data)
    assert np.array_equal(ours.export_kv(cells_of(TABLE, 5, 30)), data[5:30])
    assert_same_hidden((ours, reference), rows(normal(rng, 1, graph.width), 37), 5e-3)


@pytest.mark.parametrize("kv_format", KV_FORMATS)
def test_moves_copy_in_order_and_turn_keys(backend, rng, kv_format):
    graph = attention_graph(4, 2, 32)
    runners = both(backend, graph, kv_format)
    x = normal(rng, 64, graph.width)
    moves = [Move(0, 64, 37), Move(64, 112, 16), Move(7, 2, 50, -5)]
    for runner in runners:
        runner.start(Batch(spans=[Span(0, 64, [0, 1, 2, 3])], hidden=x)).collect()
        before = runner.export_kv(np.arange(37, dtype=np.int32))
        runner.start(Batch(moves=moves)).collect()
        assert np.array_equal(runner.export_kv(np.arange(64, 101, dtype=np.int32)), before)
        assert np.array_equal(runner.export_kv(np.arange(112, 128, dtype=np.int32)), before[:16])
    assert_same_hidden(runners, Batch(spans=[Span(52, 1, [0, 1, 2, 3])], hidden=normal(rng, 1, graph.width)), 5e-3)


def test_releasing_the_tail_keeps_the_rest(backend, rng):
    graph = attention_graph(4, 2, 32)
    runner = both(backend, graph)[0]
    batch = Batch(spans=[Span(0, 64, [0, 1, 2, 3])], hidden=normal(rng, 64, graph.width))
    first = runner.start(batch).collect().hidden
    kept = runner.export_kv(np.arange(32, dtype=np.int32))
    runner.release_pages(2)
    assert np.array_equal(runner.export_kv(np.arange(32, dtype=np.int32)), kept)
    assert np.array_equal(runner.start(batch).collect().hidden, first)


def test_scores(backend, rng):
    size = 1003
    logits = rng.integers(-40, 40, (3, size)).astype(np.float32) / 4  # many ties
    logits[1, ::7], logits[1, 5], logits[2] = np.nan, -np.inf, np.sort(logits[2])
    graph = Graph(size, (Rows("x", Weight.from_floats("logits", logits)),), (), (Add("twice", INPUT, INPUT),))
    allowed = rng.integers(0, 2**32, 32, np.uint32)
    wants = [
        Want(row, top_k, mask, report)
        for row in (2, 0, 1)
        for top_k, report in ((1, None), (40, 0), (5000, 20), (0, 3))
        for mask in (None, allowed, allowed & 0)
    ]
    ours, reference = (r.start(Batch([0, 1, 2], [Span(0, 3, TABLE)], wants)).collect() for r in both(backend, graph))
    for got, want in zip(ours.scores, reference.scores, strict=True):
        assert got[:2] + got[3:5] == want[:2] + want[3:5]
        assert np.array_equal(got.all_logits, want.all_logits)
        assert got.log_sum_exp == pytest.approx(want.log_sum_exp, abs=1e-5)


@pytest.mark.parametrize("kind", WEIGHT_TYPES)
def test_whole_model(backend, rng, kind):
    runners = both(backend, transformer(kind=kind, width=256, size=64), KV_FORMATS[1])
    batch = Batch(rng.integers(0, 100, 30).tolist(), [Span(0, 30, TABLE)], [Want(29, 0), Want(4, 0)])
    got, want = (np.array([row.all_logits for row in r.start(batch).collect().scores]) for r in runners)
    assert_close(got, want, 1e-4 if kind in FLOAT_TYPES else 0.15)


def test_ranges_of_layers_chain_into_the_whole(backend, rng):
    graph = transformer(kind="Q8_0", layers=3)
    batch = Batch(rng.integers(0, 100, 20).tolist(), [Span(0, 20, TABLE)], [Want(19, 0)])
    whole = both(backend, graph)[0].start(batch).collect()
    for layer in range(3):
        result = both(backend, graph.layer_range(layer, layer + 1))[0].start(batch).collect()
        batch.hidden = result.hidden
    assert np.array_equal(result.scores[0].all_logits, whole.scores[0].all_logits)


@pytest.mark.parametrize("wants", [[], [Want(8, 3)]])
def test_final_states_come_beside_scores(backend, rng, wants):
    batch = Batch(rng.integers(0, 100, 9).tolist(), [Span(0, 9, TABLE)], wants, state_rows=[7, 0, 8])
    got, expected = (runner.start(batch).collect() for runner in both(backend, transformer()))
    assert_close(got.states, expected.states, 0.01)
    assert [row.ids for row in got.scores] == [row.ids for row in expected.scores]
