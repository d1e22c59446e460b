"""Turns a step's plan into the plain data that a backend takes."""

import numpy as np

from llmsrv.backend import Batch, LogitsRequest, Span
from llmsrv.engine.prompt import Media
from llmsrv.engine.sequence import Sequence
from llmsrv.engine.step_budget import Plan
from llmsrv.graph import Floats
from llmsrv.kv.cache import KvCache

Drafts = dict[Sequence, list[int]]


def batch_of(plan: Plan, drafts: Drafts, cache: KvCache, *, all_hidden: bool = False) -> Batch:
    """Builds the batch, which takes the cache's pending moves along. `all_hidden` asks for every last hidden state."""
    moves = cache.take_moves()
    tokens: list[int] = []
    spans: list[Span] = []
    logits_requests: list[LogitsRequest] = []
    last_hidden_rows: list[int] = []
    token_types: list[int] = []
    embedded: list[tuple[int, Floats]] = []  # each run's first row, and its embeddings
    for sequence, count in plan:
        table, request, start, readout = sequence.block_table, sequence.request, sequence.computed, sequence.readout
        assert table
        if readout.unread:
            rows = [len(tokens) + position - start for position in readout.within(start, count)]
            if readout.scores:
                logits_requests += [LogitsRequest(row, 0, None, request.logprobs or 0) for row in rows]
            else:
                last_hidden_rows += rows
        if request.second_text is not None:
            token_types += [0] * (len(tokens) - len(token_types))
            token_types += [0 if position < request.second_text else 1 for position in range(start, start + count)]
        for places in sequence.next_rows(count):
            if request.prompt.media:
                embedded += _embeddings_at(request.prompt.media, places, len(tokens))
            tokens += sequence.history[places.start : places.stop]
        if start + count == len(sequence.history) and sequence.samples:
            logits_requests.append(sequence.generation.logits_request(len(tokens) - 1))
        draft_tokens = drafts.get(sequence, ())
        for ahead, token in enumerate(draft_tokens, 1):
            logits_requests.append(sequence.generation.logits_request(len(tokens), ahead))
            tokens.append(token)
        spans.append(cache.span(table, table.held, count + len(draft_tokens)))
    if token_types:
        token_types += [0] * (len(tokens) - len(token_types))
    if all_hidden:
        last_hidden_rows = list(range(len(tokens)))
    batch = Batch(tokens, spans, logits_requests, moves, last_hidden_rows=last_hidden_rows, token_types=token_types)
    if embedded:
        batch.embedding_rows = [row for first, part in embedded for row in range(first, first + len(part))]
        batch.embeddings = np.concatenate([part for _, part in embedded])
    return batch


def _embeddings_at(media: tuple[Media, ...], places: range, first_row: int) -> list[tuple[int, Floats]]:
    found = []
    for each in media:
        start, stop = max(each.start, places.start), min(each.stop, places.stop)
        if start < stop:
            found.append((first_row + start - places.start, each.embeddings[start - each.start : stop - each.start]))
    return found
