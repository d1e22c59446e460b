"""The bits of images and towers depend on no chunk, neighbour or stage."""

from dataclasses import replace

import numpy as np
import pytest

from llmsrv.backend import Batch, LogitsRequest, RunnerOptions, Span
from llmsrv.backend.bounds import Bounds
from llmsrv.backend.pipeline import LocalStage, Pipeline
from llmsrv.backend.testing.conformance.attention import attention_graph
from llmsrv.backend.testing.conformance.images import run_tower
from llmsrv.backend.testing.conformance.trial import PAGES, TABLE, hidden
from llmsrv.backend.testing.synthetic import tower, transformer
from llmsrv.cluster.graph_codec import pack_ops, unpack_ops
from llmsrv.graph import HIDDEN, Deepstack, KvFormat
from llmsrv_cpu import CpuBackend


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def exact(request):
    if request.param == "cpu":
        return CpuBackend()
    from tests.cuda.emulated import emulated_backend

    return emulated_backend(devices=1)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def sent(graph):
    """Gives the graph as a worker gets it."""
    return unpack_ops(pack_ops(graph), graph.weights().__getitem__)


def test_a_tower_has_the_same_bits_in_any_chunks(exact):
    graph = sent(tower(kind="F16", layers=2, heads=1, ffn_size=200))
    runner = exact.compile(graph, RunnerOptions(PAGES, threads=2))
    x, yx = normal(270, 27), np.array(list(np.ndindex(15, 18)), np.int32)
    assert np.array_equal(run_tower(runner, graph, x, yx, [270]), run_tower(runner, graph, x, yx, [1, 200, 69]))


@pytest.mark.parametrize("window", [None, 20])
def test_an_image_has_the_same_bits_in_any_batch(exact, window):
    graph, x, image = attention_graph(2, 1, 32, window, images_both_ways=True), normal(290, 128), [(240, 280)]
    runner = exact.compile(graph, RunnerOptions(PAGES + 31, threads=2))
    whole = hidden(runner, Batch(spans=[Span(0, 290, TABLE, images=image)], inputs={HIDDEN: x}))
    pieces = [Span(0, 240, TABLE), Span(240, 40, TABLE, images=image), Span(280, 10, TABLE)]
    for span, company in zip(pieces, (1, 490 if window else 3, 1), strict=True):
        own = slice(span.position, span.reach)
        inputs = {HIDDEN: np.concatenate([normal(company, 128), x[own]])}
        spans = [Span(0, company, range(PAGES, PAGES + 31)), span]
        assert np.array_equal(hidden(runner, Batch(spans=spans, inputs=inputs))[company:], whole[own])


def test_deepstack_crosses_stages_and_leaves_text_alone(exact):
    plain, options = transformer(layers=3), RunnerOptions(1, threads=1)
    layers = tuple((*ops, Deepstack("stacked", "out", 64 * (at + 1))) for at, ops in enumerate(plain.layers))
    graph = replace(plain, layers=layers)
    text = Batch([5, 6, 7, 8], [Span(0, 4, [0])], [LogitsRequest(3, 0)])
    with_image = replace(text, embedding_rows=[1, 3], embeddings=normal(2, 256))

    def logits(runner, batch):
        return runner.start(batch).collect().scores[0].all_logits

    whole, segments = exact.compile(graph, options), [sent(graph.layer_range(at, at + 1)) for at in range(3)]
    pipeline = Pipeline([LocalStage(exact.compile(each, options), 1, KvFormat().sizes(each)) for each in segments])
    assert np.array_equal(logits(pipeline, with_image), logits(whole, with_image))
    assert np.array_equal(logits(whole, text), logits(exact.compile(plain, options), text))
    pipeline.close()


@pytest.mark.parametrize(
    "change",
    [
        {"part": 4},
        {"part": -1},
        {"part": 1},
        {"yx_positions": np.zeros((1, 2), np.int32)},
        {"yx_positions": np.full((2, 2), -1, np.int32)},
        {"spans": [Span(0, 2, [0], seen=17)]},
        *({"spans": [Span(1, 2, [0], images=each)]} for each in ([(0, 2)], [(1, 4)], [(2, 2)], [(2, 3), (1, 2)])),
    ],
)
def test_a_bad_batch_of_a_tower_is_refused(change):
    graph, options = tower(layers=2, heads=1), RunnerOptions(2, threads=1)
    good = Batch(spans=[Span(0, 2, [0])], inputs={HIDDEN: normal(2, 27)})
    for check in (Bounds(graph, options).check, CpuBackend().compile(graph, options).start):
        check(good)
        with pytest.raises(ValueError, match=r"outside|match|past"):
            check(replace(good, **change))
