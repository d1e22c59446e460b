"""Attention, and everything else that touches the KV pool."""

from dataclasses import replace
from typing import Any

import numpy as np

from llmsrv.backend.batch import PAGE_TOKENS, Batch, Move, Span, cells_of
from llmsrv.backend.protocols import Runner
from llmsrv.backend.testing.conformance.trial import F16_KV, PAGES, TABLE, Cases, Trial, hidden, one_layer, rows
from llmsrv.backend.testing.synthetic import rotation, vector
from llmsrv.graph import HIDDEN, INPUT, Attention, AttentionCache, CacheKind, Graph, KvFormat, Linear, Norm, Op
from llmsrv.graph.weights import Ints, Weight

KV_FORMATS = [F16_KV, KvFormat("f32", "f32"), KvFormat("q8_0", "q8_0"), KvFormat("q8_0", "f16")]

cases = Cases()


def attention_graph(
    heads: int, kv_heads: int, size: int, window: int | None = None, query_size: float | None = 1, **scoring: Any
) -> Graph:
    """Makes a layer whose keys and values are copies of inputs, so that every backend caches the same numbers.

    Queries are normalized to `query_size`, unless it is None. A backend may take 16 bits only for those that a norm
    bounds, as it does in every decoder.
    """
    q_width, kv_width = heads * size, kv_heads * size
    parts = np.split(np.eye(q_width + 2 * kv_width), [q_width, q_width + kv_width])
    ops: list[Op] = [
        Linear(name, INPUT, Weight.from_floats(name, part)) for name, part in zip("qkv", parts, strict=True)
    ]
    queries = "q"
    if query_size is not None:
        queries = "q_normed"
        ops.append(Norm(queries, "q", Weight.from_floats("size", np.full(size, query_size)), 1e-5))
    cache = AttentionCache("kv", kv_heads, size, size, rotation(size), window)
    return one_layer(
        q_width + 2 * kv_width, *ops, Attention("y", queries, "k", "v", cache, heads, 2 * size**-0.5, **scoring)
    )


def _cells(start: int, stop: int) -> Ints:
    return np.arange(start, stop, dtype=np.int32)


def _poison(runner: Runner, graph: Graph, kv_format: KvFormat) -> None:
    cells = _cells(0, PAGES * PAGE_TOKENS)
    kind = graph.caches[0].kind
    runner.import_kv(
        cells, np.full((len(cells), kv_format.cell_bytes(graph, kind)), 0xFF, np.uint8), kind
    )  # always NaN


def _tolerance(trial: Trial, kv_format: KvFormat) -> float:
    if "q8_0" not in (kv_format.keys, kv_format.values):
        return 5e-5
    return 0.15 if trial.half_precision else 5e-3  # a tie may round either way, and so may a rounded input


@cases.add(
    [
        *((6, 2, 64, None, kv_format) for kv_format in KV_FORMATS),
        (2, 2, 20, None, F16_KV),
        (7, 1, 80, None, F16_KV),
        (50, 1, 8, None, F16_KV),
        (2, 1, 512, None, F16_KV),
        *((2, 2, 32, window, F16_KV) for window in (1, 3, 40, 300)),
    ]
)
def attention_over_pages_that_held_nan(
    trial: Trial, heads: int, kv_heads: int, size: int, window: int | None, kv_format: KvFormat
) -> None:
    graph = attention_graph(heads, kv_heads, size, window)
    runners = trial.both(graph, kv_format)
    _poison(runners[0], graph, kv_format)
    position = 0
    for step, length in enumerate((1, 5, 249, 2, 1, 260, 1, 3)):
        spans = [Span(position, length, TABLE[:40]), Span(3 * step, 3, TABLE[40:])]
        batch = Batch(spans=spans, inputs={HIDDEN: trial.normal(length + 3, graph.width)})
        trial.same_hidden(runners, batch, _tolerance(trial, kv_format))
        position += length


@cases.add([(None, F16_KV), (20, F16_KV), (None, KV_FORMATS[2])])
def attention_of_many_streams_beside_a_prompt(trial: Trial, window: int | None, kv_format: KvFormat) -> None:
    """Uses pages in order, out of order, interleaved and far apart, with two streams that share a prefix."""
    graph = attention_graph(4, 2, 32, window)
    runners = trial.both(graph, kv_format)
    _poison(runners[0], graph, kv_format)
    tables = [[0, 1, 2, 3], [6, 4, 7], [8, 10, 12], [9, 11, 13], [47, 5], [14], [15], [0, 1, 16]]
    held = [50, 40, 31, 33, 15, 1, 6, 32]

    def step(spans: list[Span]) -> None:
        batch = Batch(spans=spans, inputs={HIDDEN: trial.normal(sum(span.length for span in spans), graph.width)})
        trial.same_hidden(runners, batch, _tolerance(trial, kv_format))

    step([Span(0, length, table) for length, table in zip(held[:-1], tables, strict=False)])
    for turn, streams in enumerate((range(8), range(8), (1, 2), (0,), (4, 3, 7))):
        spans = [Span(held[stream], 1, tables[stream]) for stream in streams]
        spans.insert(1, Span(9 * turn, 9, [20, 21, 22]))
        step(spans)
        held = [length + 1 if stream in streams else length for stream, length in enumerate(held)]


@cases.add(["cap", "sinks", "both"])
def attention_with_a_cap_or_sinks(trial: Trial, which: str) -> None:
    sinks = None if which == "cap" else vector(trial.rng, 4)
    graph = attention_graph(4, 2, 32, 270, cap=None if which == "sinks" else 1.5, sinks=sinks)
    runners = trial.both(graph)
    for position, length in ((0, 1), (1, 299), (300, 1)):
        spans = [Span(position, length, TABLE), *(Span(0, 1, [page]) for page in TABLE[-3:])]
        trial.same_hidden(runners, Batch(spans=spans, inputs={HIDDEN: trial.normal(length + 3, graph.width)}), 5e-5)


@cases.add()
def attention_of_an_encoder(trial: Trial) -> None:
    graph = replace(attention_graph(2, 2, 32, causal=False), longest_input=600)
    runners = trial.both(graph)
    _poison(runners[0], graph, F16_KV)
    spans = [Span(0, 70, TABLE[:5]), Span(0, 1, TABLE[5:6]), Span(0, 530, TABLE[6:])]
    trial.same_hidden(runners, Batch(spans=spans, inputs={HIDDEN: trial.normal(601, graph.width)}), 5e-5)


@cases.add(["radius", "bias", "both"])
def attention_by_distance(trial: Trial, which: str) -> None:
    radius = {"radius": 5, "both": 140}.get(which)
    bias = None if which == "radius" else Weight.from_floats("bias", trial.normal(1, 4 * 2 * 40 + 4)[0])
    graph = replace(attention_graph(4, 2, 32, causal=False, radius=radius, position_bias=bias), longest_input=600)
    runners = trial.both(graph)
    _poison(runners[0], graph, F16_KV)
    spans = [Span(0, 30, TABLE[:5]), Span(0, 1, TABLE[5:6]), Span(0, 530, TABLE[6:])]
    trial.same_hidden(runners, Batch(spans=spans, inputs={HIDDEN: trial.normal(561, graph.width)}), 5e-5)


@cases.add()
def windows_have_a_pool_of_their_own(trial: Trial) -> None:
    graph = attention_graph(4, 2, 32, 20)
    (ours, reference), kind = trial.both(graph), CacheKind.WINDOW
    hidden(reference, Batch(spans=[Span(0, 37, TABLE, [0, 1, 2])], inputs={HIDDEN: trial.normal(37, graph.width)}))
    data = reference.export_kv(_cells(0, 37), kind)
    ours.import_kv(_cells(0, 37), data, kind)
    for runner in (ours, reference):
        runner.start(Batch(moves=[Move(32, 64, 5, kind=kind), Move(0, 16, 16)])).collect()
    trial.equal("cells and their copies", ours.export_kv(_cells(64, 69), kind), data[32:])
    trial.same_hidden(
        (ours, reference),
        Batch(spans=[Span(37, 1, TABLE, [7, 1, 4])], inputs={HIDDEN: trial.normal(1, graph.width)}),
        5e-5,
    )


@cases.add()
def keys_beyond_f16_stay_finite(trial: Trial) -> None:
    graph = attention_graph(1, 1, 32)
    x = trial.normal(3, graph.width)
    x[0, [40, 70]] = 1e6
    trial.same_hidden(trial.both(graph), rows(x))


@cases.add(KV_FORMATS)
def kv_travels_between_backends_and_pages(trial: Trial, kv_format: KvFormat) -> None:
    graph = attention_graph(4, 2, 32)
    ours, reference = trial.both(graph, kv_format)
    hidden(reference, rows(trial.normal(37, graph.width)))
    data = reference.export_kv(cells_of(TABLE, 0, 37))
    trial.equal("the sizes of a cell", data.shape, (37, kv_format.cell_bytes(graph)))
    ours.import_kv(cells_of(TABLE, 0, 37), data)
    trial.equal("imported and exported cells", ours.export_kv(cells_of(TABLE, 5, 30)), data[5:30])
    trial.same_hidden((ours, reference), rows(trial.normal(1, graph.width), 37), 5e-3)


@cases.add(KV_FORMATS)
def moves_copy_in_order_and_rotate_keys(trial: Trial, kv_format: KvFormat) -> None:
    graph = attention_graph(4, 2, 32)
    runners = trial.both(graph, kv_format)
    x = trial.normal(64, graph.width)
    moves = [Move(0, 64, 37), Move(64, 112, 16), Move(7, 2, 50, -5)]
    for runner in runners:
        hidden(runner, Batch(spans=[Span(0, 64, [0, 1, 2, 3])], inputs={HIDDEN: x}))
        before = runner.export_kv(_cells(0, 37))
        runner.start(Batch(moves=moves)).collect()
        trial.equal("cells and their copies", runner.export_kv(_cells(64, 101)), before)
        trial.equal("cells and the copies of their copies", runner.export_kv(_cells(112, 128)), before[:16])
    batch = Batch(spans=[Span(52, 1, [0, 1, 2, 3])], inputs={HIDDEN: trial.normal(1, graph.width)})
    trial.same_hidden(runners, batch, max(5e-3, _tolerance(trial, kv_format)))


@cases.add()
def releasing_the_tail_keeps_the_rest(trial: Trial) -> None:
    graph = attention_graph(4, 2, 32)
    runner = trial.ours(graph)
    batch = Batch(spans=[Span(0, 64, [0, 1, 2, 3])], inputs={HIDDEN: trial.normal(64, graph.width)})
    first = hidden(runner, batch)
    kept = runner.export_kv(_cells(0, 32))
    runner.release_pages(2)
    trial.equal("cells before and after a release", runner.export_kv(_cells(0, 32)), kept)
    trial.equal("results before and after a release", hidden(runner, batch), first)
