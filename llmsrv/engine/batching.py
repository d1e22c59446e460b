"""Turns a step's plan into the plain data that a backend takes."""

import numpy as np

from llmsrv.backend import Batch, LogitsRequest, Span
from llmsrv.engine.images.encoder import ImageEncoder
from llmsrv.engine.sequence import Sequence
from llmsrv.engine.step_budget import Plan
from llmsrv.graph import Floats
from llmsrv.kv.cache import KvCache

Drafts = dict[Sequence, list[int]]


def batch_of(
    plan: Plan, drafts: Drafts, cache: KvCache, encoder: ImageEncoder | None, *, all_hidden: bool = False
) -> Batch:
    """Builds the batch, which takes the cache's pending moves along. `all_hidden` asks for every last hidden state."""
    moves = cache.take_moves()
    tokens: list[int] = []
    spans: list[Span] = []
    logits_requests: list[LogitsRequest] = []
    last_hidden_rows: list[int] = []
    token_types: list[int] = []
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
    if encoder and any(sequence.layout for sequence, _ in plan):
        _add_images(batch, [sequence for sequence, _ in plan], encoder)
    return batch


def _add_images(batch: Batch, sequences: list[Sequence], encoder: ImageEncoder) -> None:
    """Gives the rows of tiles their embeddings, and them and all that follow their positions."""
    spans, first_row = list(batch.spans), 0
    rows: list[int] = []
    embeddings: list[Floats] = []
    positions = None
    for at, (sequence, span) in enumerate(zip(sequences, batch.spans, strict=True)):
        images = []
        for row, each in sequence.media_ahead(span.length):
            start, stop = max(0, row), min(span.length, row + each.tile.tokens)
            rows += range(first_row + start, first_row + stop)
            embeddings.append(encoder.embeddings(sequence, each.tile)[start - row : stop - row])
            images.append((span.position + start, span.position + stop))
        if sequence.whole_tiles:
            spans[at] = span._replace(images=images)
        if sequence.layout and sequence.layout.has_rope_axes:
            if positions is None:
                positions = np.repeat(batch.cache_indices()[:, None], 3, axis=1)
            positions[first_row : first_row + span.length] = np.concatenate(sequence.next_positions(span.length))
        first_row += span.length
    batch.spans = spans
    if rows:
        batch.embedding_rows, batch.embeddings = rows, np.concatenate(embeddings)
    if positions is not None:
        batch.positions = positions[:, 0].tolist()
        batch.yx_positions = np.ascontiguousarray(positions[:, 1:], np.int32) if rows else None
