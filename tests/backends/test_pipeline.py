"""Ranges of layers as one runner, with several steps in flight."""

import threading
import time
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from llmsrv.backend import Batch, LogitsRequest, Move, RunnerOptions, Span, cells_of
from llmsrv.backend.pipeline import LocalStage, Pipeline
from llmsrv.backend.protocols import FinishedStep
from llmsrv.backend.reference.runner import ReferenceBackend
from llmsrv.graph import CacheKind, KvFormat
from llmsrv_cpu import CpuBackend
from tests.engine import rig
from tests.synthetic import transformer

GRAPH = transformer(kind="Q8_0", layers=4)
OPTIONS = RunnerOptions(8, threads=1)


class Device:
    """A runner that records when, and on which thread, it works. It does so inside `start` or inside `collect`."""

    def __init__(self, runner, works_in="start"):
        self.runner, self.works_in = runner, works_in
        self.description, self.numerics = runner.description, runner.numerics
        self.intervals, self.threads = [], set()
        self.seconds, self.failing_step = 0, None
        self.may_work = threading.Event()
        self.may_work.set()

    def __getattr__(self, name):
        def call(*arguments):
            self.threads.add(threading.current_thread())
            return getattr(self.runner, name)(*arguments)

        return call

    def start(self, batch):
        if self.works_in == "start":
            return FinishedStep(self._work(batch))
        return SimpleNamespace(collect=lambda: self._work(batch))

    def _work(self, batch):
        assert self.may_work.wait(30)
        self.threads.add(threading.current_thread())
        started = time.perf_counter()
        time.sleep(self.seconds)
        self.intervals.append((started, time.perf_counter()))
        if len(self.intervals) == self.failing_step:
            raise RuntimeError("device lost")
        return self.runner.start(batch).collect()


def pipeline(*cuts, backends=None, graph=GRAPH, options=OPTIONS, works_in="start"):
    parts = [graph.layer_range(*pair) for pair in pairwise((0, *cuts, len(graph.layers)))]
    return Pipeline(
        [
            LocalStage(Device(backend.compile(part, options), works_in), len(part.layers), KvFormat().sizes(part))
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
def test_steps_in_flight_change_no_bit(in_flight):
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


@pytest.mark.parametrize("works_in", ["start", "collect"])
def test_the_engine_keeps_two_stages_working_at_once_under_load(works_in, monkeypatch):
    requests = [rig.ask(rig.prompt_of(5, seed), 12, seed) for seed in range(4)]
    expected = [rig.bits(rig.Rig().run(request)) for request in requests]
    split = pipeline(1, graph=rig.GRAPH, options=RunnerOptions(16, threads=1), works_in=works_in)
    first, second = (stage.runner for stage in split.stages)
    first.seconds = second.seconds = 0.02
    monkeypatch.setattr(rig, "CpuBackend", lambda: SimpleNamespace(compile=lambda *_: split))
    loaded = rig.Rig()
    jobs = [loaded.submit(request) for request in requests]
    loaded.drain()
    assert [rig.bits(job.result) for job in jobs] == expected
    assert any(start < end and begin < stop for start, stop in first.intervals for begin, end in second.intervals)


@pytest.mark.parametrize(("seconds", "steps"), [((0, 0, 0), 3), ((5, 4, 5), 3), ((5, 1, 5), 2), ((50, 4, 4), 1)])
def test_a_stage_that_takes_most_of_the_time_gets_whole_batches(seconds, steps):
    split = pipeline(1, 3)
    outcomes(split, [chunk(0)])
    assert all(stage.step_seconds > 0 for stage in split.stages)
    for stage, each in zip(split.stages, seconds, strict=True):
        stage.step_seconds = each
    assert split.max_in_flight == steps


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
    with pytest.raises(RuntimeError, match="device lost"):
        split.export_kv(cells_of([3], 0, 5))
    assert first.collect().scores == expected[0]
    for step in later:
        with pytest.raises(RuntimeError, match="device lost"):
            step.collect()
    assert outcomes(split, map(chunk, range(3))) == expected


def test_a_failure_that_no_one_waited_for_fails_the_next_call():
    split = pipeline(2)
    split.stages[1].runner.release_pages = lambda first: 1 / 0
    split.release_pages(4)
    with pytest.raises(ZeroDivisionError):
        split.start(chunk(0)).collect()
    assert outcomes(split, [chunk(0)]) == outcomes(whole(), [chunk(0)])


def test_an_export_does_not_overtake_a_step_in_a_stage_that_has_none_of_its_cells():
    graph, options, cells = rig.GRAPHS["recurrent"], RunnerOptions(8, threads=1), cells_of([3], 0, 5)
    split, one = pipeline(1, graph=graph, options=options), CpuBackend().compile(graph, options)
    assert not split.stages[0].cell_bytes[CacheKind.FULL]
    split.stages[0].runner.may_work.clear()
    for runner in (split, one):
        runner.start(chunk(0))
    threading.Timer(0.05, split.stages[0].runner.may_work.set).start()
    assert np.array_equal(split.export_kv(cells), one.export_kv(cells))


def test_each_runner_stays_on_one_thread_which_ends_with_the_pipeline():
    split, cells = pipeline(1, 3), cells_of([3], 0, 5)
    split.start(chunk(0))
    split.import_kv(cells, split.export_kv(cells))
    split.release_pages(4)
    last = split.start(chunk(1))
    split.close()
    assert last.collect().scores == outcomes(whole(), map(chunk, range(2)))[1]
    for stage in split.stages:
        (thread,) = stage.runner.threads
        assert not thread.is_alive() and not hasattr(stage.runner.runner, "_program")


def test_numerics_tell_which_layers_each_kind_of_device_has():
    cpu, reference = CpuBackend(), ReferenceBackend()
    assert pipeline(1, 3).numerics == whole().numerics
    assert pipeline(1, 3, backends=[cpu, cpu, reference]).numerics == pipeline(3, backends=[cpu, reference]).numerics
    assert pipeline(2, backends=[cpu, reference]).numerics != pipeline(3, backends=[cpu, reference]).numerics
