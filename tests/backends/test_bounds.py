"""A batch that points outside is refused before a device sees it."""

import numpy as np
import pytest

from llmsrv.backend import Batch, LogitsRequest, Move, RunnerOptions, Span
from llmsrv.backend.bounds import Bounds
from llmsrv.graph import HIDDEN, CacheKind, Graph, Rows, Weight
from llmsrv_cpu import CpuBackend
from tests.synthetic import transformer

GRAPH, ONE = transformer(), [Span(0, 1, [0])]


@pytest.mark.parametrize(
    "batch",
    [
        Batch([100], ONE),
        Batch([-1], ONE),
        Batch([1, 2], ONE),
        Batch([], [Span(0, 0, [0])]),
        *(Batch([1], [span]) for span in (Span(16, 1, [0]), Span(-1, 1, [0]), Span(0, 1, [4]), Span(16, 1, [-1, 0]))),
        *(
            Batch([1], ONE, [request])
            for request in (
                LogitsRequest(1, 1),
                LogitsRequest(0, -1),
                LogitsRequest(0, 1, np.zeros(3, np.uint32)),
            )
        ),
        Batch([1], ONE, last_hidden_rows=[-1]),
        Batch([1], ONE, positions=[0, 1]),
        Batch([1], ONE, positions=[-1]),
        Batch([1], ONE, embedding_rows=[0]),
        *(
            Batch([1], ONE, embedding_rows=rows, embeddings=np.zeros(shape, np.float32))
            for rows, shape in (([1], (1, 64)), ([-1], (1, 64)), ([0, 0], (2, 64)), ([0], (1, 63)), ([], (1, 64)))
        ),
        *(Batch(moves=[move]) for move in (Move(60, 0, 5), Move(0, 60, 5), Move(0, -1, 1))),
    ],
)
def test_a_bad_batch_is_refused(batch):
    """The CPU backend has checks of its own."""
    for check in (Bounds(GRAPH, RunnerOptions(4)).check, CpuBackend().compile(GRAPH, RunnerOptions(4)).start):
        with pytest.raises(ValueError, match=r"outside|match|past|shorter"):
            check(batch)


def test_a_later_range_needs_hidden_states_and_learns_how_far_a_batch_reaches():
    bounds, spans = Bounds(GRAPH.layer_range(1, 2), RunnerOptions(4)), [Span(15, 2, [2, 0, 3])]
    assert bounds.check(Batch(spans=spans, inputs={HIDDEN: np.zeros((2, 64), np.float32)})) == [48, 0, 0]
    assert bounds.check(Batch(moves=[Move(59, 0, 5)])) == [64, 0, 0]
    for inputs in ({}, {HIDDEN: np.zeros((2, 63), np.float32)}, {"other": np.zeros((2, 64), np.float32)}):
        with pytest.raises(ValueError, match="input 'hidden'"):
            bounds.check(Batch(spans=spans, inputs=inputs))


@pytest.mark.parametrize(("cells", "width"), [([64], 512), ([-1], 512), ([0], 511)])
def test_bad_cells_are_refused(cells, width):
    with pytest.raises(ValueError, match=r"outside|match"):
        Bounds(GRAPH, RunnerOptions(4)).check_cells(np.int32(cells), CacheKind.FULL, np.zeros((1, width), np.uint8))


def test_a_position_is_checked_against_a_table_inside_a_layer():
    table = Weight.from_floats("table", np.ones((8, 1)))
    bounds = Bounds(Graph(1, (), ((Rows("y", table, "position"),),), ()), RunnerOptions(1))
    inputs = {HIDDEN: np.ones((1, 1), np.float32)}
    bounds.check(Batch([], [Span(7, 1, [0])], inputs=inputs))
    with pytest.raises(ValueError, match="position lies outside"):
        bounds.check(Batch([], [Span(8, 1, [0])], inputs=inputs))
