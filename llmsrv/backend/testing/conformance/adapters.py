"""LoRA adapters, which each row of a batch has scales of its own for."""

from dataclasses import replace

import numpy as np

from llmsrv.backend.batch import Batch, LogitsRequest, Span
from llmsrv.backend.testing.adapters import ADAPTERS, with_adapters
from llmsrv.backend.testing.conformance.trial import TABLE, Cases, Trial, hidden, one_layer, rows
from llmsrv.backend.testing.synthetic import matrix, transformer, vector
from llmsrv.graph import INPUT, Floats, KvFormat, Linear

cases = Cases()


def _scales(trial: Trial, count: int, adapters: int = ADAPTERS) -> Floats:
    """Gives about half of the rows each adapter."""
    return np.where(trial.normal(count, adapters) > 0, trial.normal(count, adapters), np.float32(0))


@cases.add([1, 5, 530])
def adapters_of_one_matrix(trial: Trial, count: int) -> None:
    linear = Linear("y", INPUT, matrix(trial.rng, 37, 43), vector(trial.rng, 37), cap=3.0)
    runners, x = trial.both(with_adapters(one_layer(43, linear))), trial.normal(count, 43)
    for scales in (np.ones((count, 1), np.float32), _scales(trial, count, ADAPTERS + 1), None):
        trial.same_hidden(runners, replace(rows(x), adapter_scales=scales))


@cases.add([("F32", 2e-4), ("Q8_0", 0.2)])
def adapters_in_a_whole_model(trial: Trial, kind: str, tolerance: float) -> None:
    """Asks for the logits of some rows and the last hidden states of others, out of order."""
    runners = trial.both(with_adapters(transformer(kind=kind)), KvFormat("f32", "f32"))
    requests = [LogitsRequest(row, 0) for row in (8, 2, 5, 6)]
    batch = Batch(
        trial.tokens(9), [Span(0, 9, TABLE)], requests, last_hidden_rows=[7, 0, 3], adapter_scales=_scales(trial, 9)
    )
    got, expected = (each.start(batch).collect() for each in runners)
    got_logits, logits = (np.array([row.all_logits for row in each.scores]) for each in (got, expected))
    trial.close(got_logits, logits, tolerance)
    trial.close(got.last_hidden, expected.last_hidden, tolerance)


@cases.add(["F16", "Q8_0"])
def a_row_without_adapters_keeps_its_bits(trial: Trial, kind: str) -> None:
    graph = replace(transformer(kind=kind), head=())
    batch = Batch(trial.tokens(9), [Span(0, 4, TABLE), Span(0, 5, TABLE[1:])])
    scales = np.zeros((9, ADAPTERS), np.float32)
    scales[:4] = 1
    plain = hidden(trial.ours(graph), batch)
    mixed = hidden(trial.ours(with_adapters(graph)), replace(batch, adapter_scales=scales))
    trial.equal("rows with no adapter and those of the plain model", mixed[4:], plain[4:])
    trial.equal("the rows that change and those that have adapters", (mixed != plain).any(axis=1), scales.any(axis=1))
