"""What a batch can give in place of the usual: positions that are not cache indices, and embeddings for some rows."""

from dataclasses import replace

import numpy as np

from llmsrv.backend.batch import Batch, LogitsRequest, Span
from llmsrv.backend.protocols import Runner
from llmsrv.backend.testing.conformance.trial import TABLE, Cases, Trial, hidden
from llmsrv.backend.testing.synthetic import hybrid, matrix, transformer, vector
from llmsrv.graph import Add, Floats, Graph, KvFormat, Norm, Rows

cases = Cases()

_F32_KV = KvFormat("f32", "f32")


def _logits(runner: Runner, batch: Batch) -> Floats:
    requests = [LogitsRequest(row, 0) for row in range(len(batch.tokens))]
    return np.array([row.all_logits for row in runner.start(replace(batch, logits_requests=requests)).collect().scores])


@cases.add()
def positions_apart_from_cache_indices(trial: Trial) -> None:
    """Checks that rope follows the positions, and that masks, windows and the clearing of states do not."""
    ours, reference = trial.both(hybrid("recurrent window full", window=5), _F32_KV)
    for spans, positions in (
        ([Span(0, 9, TABLE)], [4, 5, 5, 5, 5, 9, 2, 0, 900]),
        ([Span(9, 2, TABLE), Span(0, 1, TABLE[1:], state=1)], [0, 70, 3]),
        ([Span(0, 2, TABLE)], [8, 30]),
    ):
        batch = Batch(trial.tokens(len(positions)), spans, positions=positions)
        trial.close(_logits(ours, batch), _logits(reference, batch), 2e-4)


@cases.add()
def learned_positions_apart_from_cache_indices(trial: Trial) -> None:
    table, positions = matrix(trial.rng, 10, 40), [9, 0, 9]
    runner = trial.ours(Graph(40, (Rows("x", table, "position"),), (), ()))
    batch = Batch(trial.tokens(3), [Span(50, 3, TABLE)], positions=positions)
    trial.close(hidden(runner, batch), table.to_floats()[positions])


@cases.add()
def embeddings_replace_what_the_embed_block_gives(trial: Trial) -> None:
    """Gives rows in and out of order, some beyond f16's range, in a batch so long that a backend may cut it up."""
    tables = Rows("token", matrix(trial.rng, 100, 40)), Rows("place", matrix(trial.rng, 530, 40), "position")
    runners = trial.both(
        Graph(40, (*tables, Add("sum", "token", "place"), Norm("y", "sum", vector(trial.rng, 40), 1e-5)), (), ())
    )
    rows = [529, 3, 4, 5, 0, 510, 511, 512, 513]
    plain = Batch(trial.tokens(530), [Span(0, 530, TABLE)])
    batch = replace(plain, embedding_rows=rows, embeddings=trial.normal(len(rows), 40) * np.float32(1e5))
    got, expected = (hidden(runner, batch) for runner in runners)
    trial.equal("the embeddings and their rows", got[rows], batch.embeddings)
    trial.close(np.delete(got, rows, axis=0), np.delete(expected, rows, axis=0))
    trial.same_hidden(runners, plain)


@cases.add()
def a_tokens_own_embedding_stands_in_for_it(trial: Trial) -> None:
    graph, tokens = transformer(), trial.tokens(6)
    table = next(op.table for op in graph.embed if isinstance(op, Rows)).to_floats()
    ours, reference = trial.both(graph, _F32_KV)
    plain = Batch(tokens, [Span(0, 6, TABLE)])
    batch = replace(plain, tokens=[tokens[0], 0, 0, *tokens[3:]], embedding_rows=[1, 2], embeddings=table[tokens[1:3]])
    trial.close(_logits(ours, batch), _logits(reference, plain), 1e-4)
