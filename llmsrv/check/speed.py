"""Times a generated model on one device, and says how near each kind of step comes to the device's ceilings."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from llmsrv.backend import Batch, LogitsRequest, PendingStep, Runner, RunnerOptions, Span
from llmsrv.backend.meter import Ceilings, Meter
from llmsrv.check.shapes import Shape, graph_of
from llmsrv.graph import CacheKind, Graph, KvFormat
from llmsrv.graph.passes.select_rows import select_rows
from llmsrv.graph.step_costs import cache_bytes, weight_costs
from llmsrv.kv.block_table import pages_for
from llmsrv.runtime.placement.devices import Target

STREAMS = 32
_TOP_K = 40
_MOST_STEPS = 128
_MEMORY_SHARE = 0.7
# Cautious guesses, which only decide how many layers there is time for.
_LOADED_BYTES_A_SECOND = 800e6
_PACKED_BYTES_A_SECOND = 150e6  # by each of the CPU's threads
_SHARE_OF_CEILING = 0.25
_PROMPTS = 4  # one to warm up, two to time, and one by kernel


class Work(NamedTuple):
    name: str
    streams: int
    length: int  # the tokens of each stream in a step
    depth: int  # that each stream has cached when it starts


class Loaded(NamedTuple):
    layers: int
    weight_bytes: int
    seconds: float


class Timing(NamedTuple):
    work: str
    tokens_a_second: float
    share: float  # of the ceiling
    bound: str  # which ceiling
    host_seconds: float  # spent in starting a step
    by_kernel: dict[str, float]


def works(prompt_tokens: int) -> list[Work]:
    """Lists the kinds of step. Prefill comes first, and leaves the cache that decode reads."""
    return [
        Work("prefill", 1, prompt_tokens, 0),
        Work("decode", 1, 1, prompt_tokens),
        Work(f"{STREAMS} streams", STREAMS, 1, 0),
    ]


def least_seconds(graph: Graph, work: Work, ceilings: Ceilings) -> tuple[float, str]:
    """Gives the time that a step takes at the ceiling that binds it, and that ceiling's name."""
    body, tail = select_rows(list(graph.ops()))
    costs = [*weight_costs(body, work.streams * work.length), *weight_costs(tail, work.streams)]
    read = sum(each.read_bytes for each in costs)
    read += work.streams * cache_bytes(KvFormat().sizes(graph), work.depth, graph.window)
    products = sum(each.products for each in costs)
    return max((read / ceilings.read, "bandwidth"), (products / ceilings.quantized, "matmul"))


def affordable_layers(
    shape: Shape, target: Target, threads: int, ceilings: Ceilings, prompt: Work, seconds: float
) -> int:
    """Gives the most layers that fit the memory, and that can be loaded and run in this time. It may be 0."""
    loading = _PACKED_BYTES_A_SECOND * threads if target.is_host else _LOADED_BYTES_A_SECOND

    def costs(layers: int) -> tuple[float, float]:
        graph = graph_of(shape, layers)
        size = target.backend.weight_bytes(graph)
        running = _PROMPTS * least_seconds(graph, prompt, ceilings)[0] / _SHARE_OF_CEILING
        return size + STREAMS * KvFormat().cell_bytes(graph, CacheKind.STATE), size / loading + running

    (size, spent), (more_size, more_spent) = costs(shape.period), costs(2 * shape.period)
    if (room := _MEMORY_SHARE * target.device.free_bytes) < size:
        return 0
    further = min((room - size) / (more_size - size), max(0, seconds - spent) / (more_spent - spent))
    return min(shape.layers, shape.period * (1 + int(further)))


def measure(
    target: Target, meter: Meter, graph: Graph, ceilings: Ceilings, kinds: list[Work], seconds: float
) -> Iterator[Loaded | Timing]:
    """Loads the graph, and times each kind of step for about `seconds`."""
    pages = max(work.streams * _pages_of_a_stream(work) for work in kinds)
    started = time.perf_counter()
    with closing(meter.compile(graph, RunnerOptions(pages, states=STREAMS))) as runner:
        yield Loaded(len(graph.layers), target.backend.weight_bytes(graph), time.perf_counter() - started)
        for work in kinds:
            batch = _batches(work, graph.logits.weight.rows)
            step_seconds, host_seconds, steps = _time_steps(runner, batch, seconds)
            least, bound = least_seconds(graph, work, ceilings)
            by_kernel = dict(meter.time_by_kernel(batch(steps)))
            speed = work.streams * work.length / step_seconds
            yield Timing(work.name, speed, least / step_seconds, bound, host_seconds, by_kernel)


def _pages_of_a_stream(work: Work) -> int:
    return pages_for(work.depth + work.length + _MOST_STEPS + 1)


def _batches(work: Work, vocabulary: int) -> Callable[[int], Batch]:
    """Gives a function from a step's number to its batch. Streams grow by a token a step, and a prompt starts anew."""
    rng, count = np.random.default_rng(0), _pages_of_a_stream(work)
    tables = [list(range(stream * count, (stream + 1) * count)) for stream in range(work.streams)]
    requests = [LogitsRequest((stream + 1) * work.length - 1, _TOP_K) for stream in range(work.streams)]

    def batch(step: int) -> Batch:
        position = work.depth + step if work.length == 1 else 0
        spans = [Span(position, work.length, table, state=stream) for stream, table in enumerate(tables)]
        return Batch(rng.integers(0, vocabulary, work.streams * work.length).tolist(), spans, requests)

    return batch


def _time_steps(runner: Runner, batch: Callable[[int], Batch], seconds: float) -> tuple[float, float, int]:
    """Gives the seconds of a step, the median of those spent in starting it, and how many ran.

    As in the server, a step is queued before the last one is read.
    """
    if not all(row.ids for row in runner.start(batch(0)).collect().scores):  # the first may compile kernels
        raise FloatingPointError("the model's logits are NaN")
    starting: list[float] = []
    pending: PendingStep | None = None
    began = time.perf_counter()
    while len(starting) < 2 or (time.perf_counter() - began < seconds and len(starting) + 1 < _MOST_STEPS):
        following = batch(len(starting) + 1)
        started = time.perf_counter()
        earlier, pending = pending, runner.start(following)
        starting.append(time.perf_counter() - started)
        if earlier:
            earlier.collect()
    assert pending
    pending.collect()
    return (time.perf_counter() - began) / len(starting), statistics.median(starting), len(starting) + 1
