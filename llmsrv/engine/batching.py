"""From a plan to the plain data that a backend takes."""

from llmsrv.backend import Batch, LogitsRequest, Span
from llmsrv.engine.sequence import Sequence
from llmsrv.engine.step_budget import Plan
from llmsrv.kv.cache import KvCache

Drafts = dict[Sequence, list[int]]


def batch_of(plan: Plan, drafts: Drafts, cache: KvCache) -> Batch:
    """It takes the cache's pending moves along."""
    moves = cache.take_moves()
    tokens: list[int] = []
    spans: list[Span] = []
    logits_requests: list[LogitsRequest] = []
    last_hidden_rows: list[int] = []
    segments: list[int] = []
    for sequence, count in plan:
        assert sequence.block_table
        start, readout = sequence.computed, sequence.readout
        if readout.unread:
            rows = [len(tokens) + position - start for position in readout.within(start, count)]
            if readout.scores:
                logits_requests += [LogitsRequest(row, 0, None, sequence.request.logprobs or 0) for row in rows]
            else:
                last_hidden_rows += rows
        if (second := sequence.request.second_text) is not None:
            segments += [0] * (len(tokens) - len(segments))
            segments += [int(position >= second) for position in range(start, start + count)]
        tokens += sequence.next_tokens(count)
        if start + count == len(sequence.history) and sequence.samples:
            logits_requests.append(sequence.generation.logits_request(len(tokens) - 1))
        draft_tokens = drafts.get(sequence, ())
        for ahead, token in enumerate(draft_tokens, 1):
            logits_requests.append(sequence.generation.logits_request(len(tokens), ahead))
            tokens.append(token)
        spans.append(cache.span(sequence.block_table, sequence.block_table.held, count + len(draft_tokens)))
    segments += [0] * (len(tokens) - len(segments)) if segments else []
    return Batch(tokens, spans, logits_requests, moves, last_hidden_rows=last_hidden_rows, segments=segments)
