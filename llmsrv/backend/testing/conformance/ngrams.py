"""Hashed n-gram embeddings, which a backend may lack."""

import numpy as np

from llmsrv.backend.batch import Batch, Move, Span
from llmsrv.backend.testing.conformance.trial import STATES, TABLE, Cases, Trial, one_layer, rows
from llmsrv.backend.testing.synthetic import matrix
from llmsrv.graph import HIDDEN, INPUT, CacheKind, Columns, NgramRows, RootedDots, StateCache

cases = Cases()

_ALL = np.arange(STATES, dtype=np.int32)
_BOUNDARY = 3


@cases.add(
    [("F32", 5), *((kind, 160) for kind in ("BF16", "Q8_0", "Q4_0", "Q5_1", "IQ4_NL")), ("Q6_K", 256), ("IQ2_S", 256)],
    optional=True,
)
def ngram_rows_over_states_that_held_nan(trial: Trial, kind: str, columns: int) -> None:
    table = tuple(matrix(trial.rng, count, columns, kind) for count in (30, 1, 43))
    multipliers = 2**63 + 12345, 3**30, 5**20
    op = NgramRows("y", StateCache("tokens", 2), table, multipliers, (13, 17, 19, 23), (0, 13, 30, 51), _BOUNDARY)
    runners = trial.both(one_layer(1, op))
    runners[0].import_kv(_ALL, np.full((STATES, 8), 0xFF, np.uint8), CacheKind.STATE)
    for spans, moves in (
        ([Span(0, 1, TABLE, state=2), Span(0, 17, TABLE, None, 0, [(1, 7), (8, 4), (17, 5)])], []),
        ([Span(17, 1, TABLE, state=0), Span(1, 2, TABLE, state=2), Span(8, 1, TABLE, None, 4, [(1, 6)])], []),
        ([Span(1, 3, TABLE, state=1), Span(9, 3, TABLE, state=6)], [Move(7, 1, 1, kind=CacheKind.STATE)]),
    ):
        tokens = trial.rng.choice([0, 1, _BOUNDARY, 77, 248000], sum(span.length for span in spans)).tolist()
        trial.same_hidden(runners, Batch(tokens, spans, moves=moves, inputs={HIDDEN: trial.normal(len(tokens), 1)}))
    used = np.delete(_ALL, 3)
    trial.equal("the states", *(runner.export_kv(used, CacheKind.STATE) for runner in runners))


@cases.add(optional=True)
def rooted_dots(trial: Trial) -> None:
    graph = one_layer(240, Columns("a", INPUT, 0, 120), Columns("b", INPUT, 120, 120), RootedDots("y", "a", "b", 3))
    x = trial.normal(9, 240)
    x[0], x[1] = 0, x[1] * 1e-5
    trial.same_hidden(trial.both(graph), rows(x))
