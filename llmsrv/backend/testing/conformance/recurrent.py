"""The gated delta net, convolutions, Mamba-2, and their pool of states."""

import numpy as np

from llmsrv.backend.batch import Batch, Move, Span
from llmsrv.backend.testing.conformance.trial import STATES, TABLE, Cases, Trial, hidden
from llmsrv.backend.testing.synthetic import delta_net, vector
from llmsrv.graph import (
    HIDDEN,
    INPUT,
    CacheKind,
    CausalConv,
    Columns,
    DeltaHeads,
    Graph,
    MambaHeads,
    MambaScan,
    Ops,
    StateCache,
    Weight,
)

cases = Cases()

_ALL = np.arange(STATES, dtype=np.int32)


@cases.add([(2, 4, 32, 64, 4, False), (2, 6, 64, 32, 2, True)])
def delta_net_over_states_that_held_nan(
    trial: Trial, key_heads: int, heads: int, key_size: int, size: int, taps: int, tiled: bool
) -> None:
    shape = DeltaHeads(key_heads, heads, key_size, size)
    graph = Graph(48, (), tuple(delta_net(trial.rng, name, shape, 48, taps=taps, tiled=tiled) for name in "ab"), ())
    _scan_over_states_that_held_nan(trial, graph, 37)


@cases.add([(40, 2, False), (600, 4, True), (32, 10, True)])
def convolution(trial: Trial, channels: int, taps: int, biased: bool) -> None:
    layer = (_convolution(trial, "y", INPUT, channels, taps, biased=biased),)
    _scan_over_states_that_held_nan(trial, Graph(channels, (), (layer,), ()), 70)


@cases.add([(4, 24, 2, 16), (2, 80, 1, 128)])
def mamba_scan(trial: Trial, count: int, size: int, groups: int, state_size: int) -> None:
    heads = MambaHeads(count, size, groups, state_size)
    _scan_over_states_that_held_nan(trial, Graph(heads.channels + count, (), (_mamba(trial, heads),), ()), 70)


@cases.add()
def states_of_every_kind_share_a_cell(trial: Trial) -> None:
    heads = MambaHeads(2, 16, 1, 16)
    width = heads.channels + heads.count
    layers = (
        (_convolution(trial, "y", INPUT, width, 3, biased=False),),
        delta_net(trial.rng, "delta", DeltaHeads(1, 1, 32, 32), width),
        _mamba(trial, heads),
    )
    _scan_over_states_that_held_nan(trial, Graph(width, (), layers, ()), 17)


def _convolution(trial: Trial, out: str, x: str, channels: int, taps: int, *, biased: bool) -> CausalConv:
    weight, bias = Weight.from_floats("taps", trial.normal(taps * channels)), vector(trial.rng, channels)
    return CausalConv(out, x, StateCache("conv", (taps - 1) * channels), weight, taps, bias if biased else None)


def _mamba(trial: Trial, heads: MambaHeads) -> Ops:
    """Makes a scan of the input's columns, in which one head remembers for long, and another forgets at once."""
    rates = Weight.from_floats("rates", -np.geomspace(0.003, 100, heads.count))
    vectors = rates, vector(trial.rng, heads.count), vector(trial.rng, heads.count)
    return (
        Columns("x", INPUT, 0, heads.channels),
        Columns("steps", INPUT, heads.channels, heads.count),
        MambaScan("y", "x", "steps", StateCache("scan", heads.floats), heads, *vectors),
    )


def _scan_over_states_that_held_nan(trial: Trial, graph: Graph, longest: int) -> None:
    """Starts, continues, saves and moves states, and compares the results and then the whole pool."""
    runners, floats = trial.both(graph), sum(cache.floats for cache in graph.recurrent)
    runners[0].import_kv(_ALL, np.full((STATES, 4 * floats), 0xFF, np.uint8), CacheKind.STATE)
    for spans, moves in (
        ([Span(0, 1, TABLE, state=2), Span(0, longest, TABLE, None, 0, [(1, 7), (16, 4), (longest, 5)])], []),
        ([Span(longest, 1, TABLE, state=0), Span(1, 2, TABLE, state=2), Span(16, 1, TABLE, None, 4, [(1, 6)])], []),
        (
            [Span(1, 3, TABLE, state=1), Span(17, 3, TABLE, state=6)],
            [Move(7, 3, 1, kind=CacheKind.STATE), Move(3, 1, 1, kind=CacheKind.STATE)],
        ),
    ):
        x = trial.normal(sum(span.length for span in spans), graph.width)
        trial.same_hidden(runners, Batch(spans=spans, moves=moves, inputs={HIDDEN: x}), 1e-4)
    got, expected = (runner.export_kv(_ALL, CacheKind.STATE).view(np.float32) for runner in runners)
    trial.close(got, expected, 2e-4)


@cases.add()
def states_travel_between_backends(trial: Trial) -> None:
    ours, reference = trial.both(Graph(48, (), (delta_net(trial.rng, "only", DeltaHeads(1, 2, 32, 64), 48),), ()))
    hidden(reference, Batch(spans=[Span(0, 9, TABLE, state=5)], inputs={HIDDEN: trial.normal(9, 48)}))
    data = reference.export_kv(_ALL[5:6], CacheKind.STATE)
    ours.import_kv(_ALL[5:6], data, CacheKind.STATE)
    trial.equal("an imported and exported state", ours.export_kv(_ALL[5:6], CacheKind.STATE), data)
    trial.same_hidden(
        (ours, reference), Batch(spans=[Span(9, 2, TABLE, state=5)], inputs={HIDDEN: trial.normal(2, 48)}), 1e-4
    )
