"""What latent attention needs: a matrix for each head, and values that are a part of keys or of another size."""

import numpy as np

from llmsrv.backend.batch import PAGE_TOKENS, Batch, Move, Span, cells_of
from llmsrv.backend.testing.conformance.attention import KV_FORMATS
from llmsrv.backend.testing.conformance.trial import F16_KV, PAGES, TABLE, Cases, Trial, hidden, one_layer, rows
from llmsrv.backend.testing.synthetic import matrix, rotation
from llmsrv.graph import (
    FLOAT_TYPES,
    HIDDEN,
    INPUT,
    Attention,
    AttentionCache,
    Columns,
    Graph,
    HeadLinear,
    KvFormat,
    Norm,
    Weight,
)

_Q8_KV = KV_FORMATS[2]

cases = Cases()


def uneven_graph(heads: int, key_size: int, value_size: int, *, is_latent: bool = True) -> Graph:
    """Makes a layer whose keys and values are columns of its input. A cache that is not latent has two KV heads."""
    kv_heads = 1 if is_latent else 2
    cache = AttentionCache("kv", kv_heads, key_size, value_size, rotation(key_size, 32), is_latent=is_latent)
    return one_layer(
        (heads + kv_heads) * key_size,
        Columns("q", INPUT, 0, heads * key_size),
        Columns("k", INPUT, heads * key_size, kv_heads * key_size),
        *([] if is_latent else [Columns("v", INPUT, 0, kv_heads * value_size)]),
        Norm("q_normed", "q", Weight.from_floats("size", np.ones(key_size)), 1e-5),
        Attention("y", "q_normed", "k", None if is_latent else "v", cache, heads, 2 * key_size**-0.5),
    )


def _tolerance(trial: Trial, kv_format: KvFormat) -> float:
    if kv_format.keys != "q8_0":
        return 5e-5
    return 0.15 if trial.half_precision else 5e-3


@cases.add([("F32", 20, 7, 3), ("F16", 64, 48, 0), ("Q8_0", 96, 64, 32), ("Q4_K", 256, 40, 0)])
def a_matrix_for_each_head(trial: Trial, kind: str, columns: int, outputs: int, kept: int) -> None:
    weights = tuple(matrix(trial.rng, outputs, columns, kind) for _ in range(3))
    graph = one_layer(3 * (kept + columns), HeadLinear("y", INPUT, weights, kept))
    runners = trial.both(graph)
    for count in (1, 101):
        trial.same_hidden(runners, rows(trial.normal(count, graph.width)), 2e-5 if kind in FLOAT_TYPES else 0.05)


@cases.add([(96, 64, True, F16_KV), (96, 64, True, _Q8_KV), (96, 64, True, KV_FORMATS[1]), (40, 72, False, F16_KV)])
def values_unlike_keys_over_pages_that_held_nan(
    trial: Trial, key_size: int, value_size: int, is_latent: bool, kv_format: KvFormat
) -> None:
    graph = uneven_graph(7 if is_latent else 4, key_size, value_size, is_latent=is_latent)
    runners = trial.both(graph, kv_format)
    everywhere = np.arange(PAGES * PAGE_TOKENS, dtype=np.int32)
    runners[0].import_kv(everywhere, np.full((len(everywhere), kv_format.cell_bytes(graph)), 0xFF, np.uint8))
    position = 0
    for step, length in enumerate((1, 253, 5, 1)):
        spans = [Span(position, length, TABLE[:40]), Span(step, 1, TABLE[40:])]
        batch = Batch(spans=spans, inputs={HIDDEN: trial.normal(length + 1, graph.width)})
        trial.same_hidden(runners, batch, _tolerance(trial, kv_format))
        position += length


@cases.add([(576, 512, True, F16_KV), (96, 64, True, _Q8_KV), (40, 72, False, F16_KV)])
def values_unlike_keys_travel_and_shift(
    trial: Trial, key_size: int, value_size: int, is_latent: bool, kv_format: KvFormat
) -> None:
    graph = uneven_graph(4, key_size, value_size, is_latent=is_latent)
    ours, reference = runners = trial.both(graph, kv_format)
    trial.same_hidden(runners, rows(trial.normal(2, graph.width)), _tolerance(trial, kv_format))
    hidden(reference, Batch(spans=[Span(0, 37, [0, 1, 2])], inputs={HIDDEN: trial.normal(37, graph.width)}))
    data = reference.export_kv(cells_of([0, 1, 2], 0, 37))
    trial.equal("the sizes of a cell", data.shape, (37, kv_format.cell_bytes(graph)))
    ours.import_kv(cells_of([0, 1, 2], 0, 37), data)
    for runner in runners:
        runner.start(Batch(moves=[Move(0, 64, 37), Move(7, 2, 30, -5)])).collect()
    trial.equal("cells and their copies", ours.export_kv(cells_of([4, 5, 6], 0, 37)), data)
    batch = Batch(spans=[Span(32, 1, [0, 1, 2])], inputs={HIDDEN: trial.normal(1, graph.width)})
    trial.same_hidden(runners, batch, max(5e-3, _tolerance(trial, kv_format)))
