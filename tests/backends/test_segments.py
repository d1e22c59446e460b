"""A graph may be cut anywhere, and a pipeline carries the named values that cross."""

from contextlib import closing

import numpy as np
import pytest

from llmsrv.backend import BackendError, Batch, LogitsRequest, RunnerOptions, Span
from llmsrv.backend.pipeline import LocalStage, Pipeline
from llmsrv.backend.reference.runner import ReferenceBackend
from llmsrv.cluster.graph_codec import pack_ops, unpack_ops
from llmsrv.graph import HIDDEN, CacheKind, KvFormat
from llmsrv.graph.passes import Cut, cut
from llmsrv_cpu import CpuBackend
from tests.synthetic import hybrid

GRAPH, OPTIONS = hybrid("window recurrent experts", kind="Q8_0"), RunnerOptions(2, threads=1)
PLACES = [Cut(layer, op) for layer, block in enumerate(GRAPH.layers) for op in range(len(block))] + [Cut(3)]
BATCH = Batch(
    list(range(9)),
    [Span(0, 9, [1])],
    [LogitsRequest(8, 0)],
    positions=[0, 1, 1, 1, 2, 3, 4, 5, 6],
    embedding_rows=[2],
    embeddings=np.ones((1, 64), np.float32),
)


def before(layer, name):
    return Cut(layer, [op.out for op in GRAPH.layers[layer]].index(name))


def bits(backend, segments):
    """Gives the logits, and the caches in the neutral layout."""
    stages = [LocalStage(backend.compile(each, OPTIONS), len(each.layers), KvFormat().sizes(each)) for each in segments]
    with closing(Pipeline(stages)) as pipeline:
        logits = pipeline.start(BATCH).collect().scores[0].all_logits
        cells = pipeline.export_kv(np.int32([16, 24]), CacheKind.WINDOW)
        return logits.tobytes(), cells.tobytes(), pipeline.export_kv(np.int32([0]), CacheKind.STATE).tobytes()


def test_a_segment_lists_what_it_takes_and_gives():
    first, second, third, last = cut(GRAPH, [before(2, "routes"), before(2, "out"), Cut(1)])
    assert first.inputs == last.outputs == {}
    assert first.outputs == second.inputs == {HIDDEN: 64}
    assert second.outputs == third.inputs == {"input": 64, "scores": 5}
    assert third.outputs == last.inputs == {"input": 64, "mixed": 64}
    sent = unpack_ops(pack_ops(third))
    assert (sent.inputs, sent.outputs) == (third.inputs, third.outputs)


def test_the_reference_may_be_cut_before_every_op():
    assert bits(ReferenceBackend(), cut(GRAPH, PLACES)) == bits(ReferenceBackend(), [GRAPH])


def test_no_cut_changes_a_bit_on_the_cpu_and_one_inside_a_fused_kernel_is_refused():
    fused = [before(1, "activated"), before(1, "recalled"), before(2, "mixed")]
    whole = bits(CpuBackend(), [GRAPH])
    for place in PLACES:
        if place in fused:
            with pytest.raises(BackendError, match="without the ops that it is fused with"):
                bits(CpuBackend(), cut(GRAPH, [place]))
        else:
            assert bits(CpuBackend(), cut(GRAPH, [place])) == whole, place


def test_the_cpu_refuses_a_batch_that_lacks_an_input():
    runner = CpuBackend().compile(cut(GRAPH, [before(2, "routes")])[1], OPTIONS)
    with pytest.raises(ValueError, match="an input is missing"):
        runner.start(Batch(spans=BATCH.spans, inputs={"input": np.zeros((9, 64), np.float32)}))


@pytest.mark.parametrize("place", [Cut(-1), Cut(4), Cut(3, 1), Cut(2, 4), Cut(0, -1)])
def test_a_place_that_does_not_exist_is_refused(place):
    with pytest.raises(ValueError, match="no place to cut"):
        cut(GRAPH, [place])


def test_ops_that_share_a_cache_cannot_be_parted():
    with pytest.raises(ValueError, match="reads the cache"):
        cut(hybrid("full borrower"), [Cut(1, 2)])
