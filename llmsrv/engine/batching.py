"""From a plan to the plain data that a backend takes."""

from llmsrv.backend import Batch, Span, Want
from llmsrv.engine.sequence import Sequence
from llmsrv.engine.step_budget import Plan
from llmsrv.kv.cache import KvCache

Drafts = dict[Sequence, list[int]]


def batch_of(plan: Plan, drafts: Drafts, cache: KvCache) -> Batch:
    """It takes the cache's pending moves along."""
    moves = cache.take_moves()
    tokens: list[int] = []
    spans: list[Span] = []
    wants: list[Want] = []
    state_rows: list[int] = []
    segments: list[int] = []
    for sequence, count in plan:
        assert sequence.lease
        start, readout = sequence.computed, sequence.readout
        if readout.unread:
            rows = [len(tokens) + position - start for position in readout.within(start, count)]
            if readout.scores:
                wants += [Want(row, 0, None, sequence.request.logprobs or 0) for row in rows]
            else:
                state_rows += rows
        if (second := sequence.request.second_text) is not None:
            segments += [0] * (len(tokens) - len(segments))
            segments += [int(position >= second) for position in range(start, start + count)]
        tokens += sequence.next_tokens(count)
        if start + count == len(sequence.history) and sequence.samples:
            wants.append(sequence.generation.want(len(tokens) - 1))
        guesses = drafts.get(sequence, ())
        for ahead, token in enumerate(guesses, 1):
            wants.append(sequence.generation.want(len(tokens), ahead))
            tokens.append(token)
        spans.append(cache.span(sequence.lease, sequence.lease.held, count + len(guesses)))
    segments += [0] * (len(tokens) - len(segments)) if segments else []
    return Batch(tokens, spans, wants, moves, state_rows=state_rows, segments=segments)
