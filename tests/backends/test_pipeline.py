"""Ranges of layers as one runner, with several steps in flight."""

from itertools import pairwise

import numpy as np
import pytest

from llmsrv.backend import Batch, LogitsRequest, Move, RunnerOptions, Span, cells_of
from llmsrv.backend.pipeline import Pipeline, Stage
from llmsrv.backend.reference.runner import ReferenceBackend
from llmsrv.graph import KvFormat
from llmsrv_cpu import CpuBackend
from tests.synthetic import transformer

GRAPH = transformer(kind="Q8_0", layers=4)
OPTIONS = RunnerOptions(8, threads=1)


class Deferred:
    """A stage that, like a device, is busy from `start` until its step is collected."""

    def __init__(self, runner, busy):
        self.runner, self.busy = runner, busy
        self.most_busy = self.steps = 0
        self.failing_step = None

    def __getattr__(self, name):
        assert self not in self.busy
        return getattr(self.runner, name)

    def start(self, batch):
        assert self not in self.busy
        self.busy[self] = batch
        self.most_busy = max(self.most_busy, len(self.busy))
        return self

    def collect(self):
        batch, self.steps = self.busy.pop(self), self.steps + 1
        if self.steps == self.failing_step:
            raise RuntimeError("device lost")
        return self.runner.start(batch).collect()


def pipeline(*cuts, backends=None):
    busy, parts = {}, [GRAPH.layer_range(*pair) for pair in pairwise((0, *cuts, 4))]
    return Pipeline(
        [
            Stage(Deferred(backend.compile(part, OPTIONS), busy), len(part.layers), KvFormat().sizes(part))
            for part, backend in zip(parts, backends or [CpuBackend()] * len(parts), strict=True)
        ]
    )


def chunk(number):
    tokens = [(7 * number + at) % 100 for at in range(5)]
    return Batch(tokens, [Span(5 * number, 5, [3, 1, 2])], [LogitsRequest(4, 6, np.full(4, 0x77777777, np.uint32), 2)])


def outcomes(runner, batches):
    return [runner.start(batch).collect().scores for batch in batches]


def whole():
    return CpuBackend().compile(GRAPH, OPTIONS)


@pytest.mark.parametrize("in_flight", [1, 2, 3, 7])
def test_steps_in_flight_keep_every_stage_busy_and_change_no_bit(in_flight):
    split, pending, found = pipeline(1, 3), [], []
    for number in range(9):
        batch = chunk(number)
        pending.append(split.start(batch))
        batch.spans[0].pages.reverse()  # the caller's again, once `start` returns
        batch.logits_requests[0].allowed[:] = 0
        if len(pending) == in_flight:
            found.append(pending.pop(0).collect().scores)
    found += reversed([step.collect().scores for step in reversed(pending)])
    assert found == outcomes(whole(), map(chunk, range(9)))
    assert max(stage.runner.most_busy for stage in split.stages) == min(in_flight, 3)


def test_kv_has_the_layout_of_the_whole_and_waits_for_steps_in_flight():
    split, other, one, cells = pipeline(1, 3), pipeline(2), whole(), cells_of([3, 1, 2], 0, 10)
    for runner in (split, one):
        for batch in (chunk(0), chunk(1), Batch(moves=[Move(50, 48, 4, -2)])):
            runner.start(batch)
    data = split.export_kv(cells)
    assert np.array_equal(data, one.export_kv(cells))
    other.import_kv(cells, data)
    other.release_pages(4)
    assert outcomes(other, [chunk(2)]) == outcomes(one, [chunk(2)])
    with pytest.raises(ValueError, match="does not match"):
        other.import_kv(cells, data[:, 1:])


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_a_failure_takes_later_steps_with_it_and_leaves_the_stages_usable(stage):
    split, expected = pipeline(1, 3), outcomes(whole(), map(chunk, range(3)))
    split.stages[stage].runner.failing_step = 2
    first, *later = (split.start(chunk(number)) for number in range(3))
    assert first.collect().scores == expected[0]
    for step in later:
        with pytest.raises(RuntimeError, match="device lost"):
            step.collect()
    assert outcomes(split, map(chunk, range(3))) == expected


def test_numerics_tell_which_layers_each_kind_of_device_has():
    cpu, reference = CpuBackend(), ReferenceBackend()
    assert pipeline(1, 3).numerics == whole().numerics
    assert pipeline(1, 3, backends=[cpu, cpu, reference]).numerics == pipeline(3, backends=[cpu, reference]).numerics
    assert pipeline(2, backends=[cpu, reference]).numerics != pipeline(3, backends=[cpu, reference]).numerics
