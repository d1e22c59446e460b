"""The gated delta net, and its pool of states."""

import numpy as np

from llmsrv.backend.batch import Batch, Move, Span
from llmsrv.backend.testing.conformance.trial import STATES, TABLE, Cases, Trial, hidden
from llmsrv.backend.testing.synthetic import delta_net
from llmsrv.graph import HIDDEN, CacheKind, DeltaHeads, Graph

cases = Cases()

_ALL = np.arange(STATES, dtype=np.int32)


@cases.add([(2, 4, 32, 64, 4, False), (2, 6, 64, 32, 2, True)])
def delta_net_over_states_that_held_nan(
    trial: Trial, key_heads: int, heads: int, key_size: int, size: int, taps: int, tiled: bool
) -> None:
    shape = DeltaHeads(key_heads, heads, key_size, size)
    graph = Graph(48, (), tuple(delta_net(trial.rng, name, shape, 48, taps=taps, tiled=tiled) for name in "ab"), ())
    runners, floats = trial.both(graph), sum(cache.floats for cache in graph.recurrent)
    runners[0].import_kv(_ALL, np.full((STATES, 4 * floats), 0xFF, np.uint8), CacheKind.STATE)
    for spans, moves in (
        ([Span(0, 1, TABLE, state=2), Span(0, 37, TABLE, None, 0, [(1, 7), (16, 4), (37, 5)])], []),
        ([Span(37, 1, TABLE, state=0), Span(1, 2, TABLE, state=2), Span(16, 1, TABLE, None, 4, [(1, 6)])], []),
        (
            [Span(1, 3, TABLE, state=1), Span(17, 3, TABLE, state=6)],
            [Move(7, 3, 1, kind=CacheKind.STATE), Move(3, 1, 1, kind=CacheKind.STATE)],
        ),
    ):
        x = trial.normal(sum(span.length for span in spans), 48)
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
