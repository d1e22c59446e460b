"""Runs a tower, and then its decoder on a prompt with the image in it, without an engine."""

import numpy as np

from llmsrv.backend import PAGE_TOKENS, Batch, LogitsRequest, RunnerOptions, Span
from llmsrv.graph import HIDDEN, KvFormat
from tests.models.cases import log_probabilities
from tests.models.tower_cases import BREAK_TOKEN, CASES, IMAGE_TOKEN, START_TOKEN

EXACT = KvFormat("f32", "f32")
BEFORE, AFTER = [11, 48, 159, START_TOKEN], [44, 3, 236, 143, 24, 179]


def pixels_of(name):
    return np.random.RandomState(5).randint(0, 256, (*CASES[name].size, 3)).astype(np.uint8)


def grid_of(processor, pixels):
    return pixels.shape[0] // processor.token_side, pixels.shape[1] // processor.token_side


def image_tokens(rows, columns, *, row_breaks):
    """Gives the tokens that transformers needs in an image's place."""
    return (([IMAGE_TOKEN] * columns + [BREAK_TOKEN]) * rows)[:-1] if row_breaks else [IMAGE_TOKEN] * rows * columns


def _spans(each, chunk):
    """Yields the one span of each step of a pass, with the rows that it takes."""
    count, first = len(each.rows), 0
    for length in each.windows or [min(chunk, count - first) for first in range(0, count, chunk)]:
        pages = list(range(-(-count // PAGE_TOKENS)))
        span = Span(0, length, pages) if each.windows else Span(first, length, pages, seen=count)
        yield span, slice(first, first + length)
        first += length


def embeddings_of(tower, pixels, backend, chunk=29, kv_format=EXACT):
    runner = backend.compile(tower.graph, RunnerOptions(-(-tower.most_rows // PAGE_TOKENS), kv_format))
    passes, result = tower.encode(pixels), None
    try:
        while True:
            each, results = passes.send(result), []
            assert len(each.rows) <= tower.most_rows
            for span, rows in _spans(each, chunk):
                yx = None if each.yx_positions is None else each.yx_positions[rows]
                batch = Batch(spans=[span], inputs={HIDDEN: each.rows[rows]}, part=each.part, yx_positions=yx)
                results.append(runner.start(batch).collect().outputs[HIDDEN].copy())
            result = np.concatenate(results)
    except StopIteration as end:
        assert len(end.value) <= tower.most_tokens
        return end.value


def after_image(model, embeddings, grid, backend, before=BEFORE, after=AFTER, kv_format=EXACT):
    """Gives the log-probabilities at each token that follows the image."""
    start, stop = len(before), len(before) + len(embeddings)
    tokens = [*before, *[IMAGE_TOKEN] * len(embeddings), *after]
    pages = -(-len(tokens) // PAGE_TOKENS)
    span = Span(0, len(tokens), list(range(pages)), images=[(start, stop)] if model.graph.needs_whole_images else ())
    requests = [LogitsRequest(row, 0) for row in range(stop, len(tokens))]
    batch = Batch(tokens, [span], requests, embedding_rows=list(range(start, stop)), embeddings=embeddings)
    if model.graph.has_rope_axes:
        batch.positions = [*range(start), *[start] * len(embeddings), *(start + max(grid) + np.arange(len(after)))]
        batch.yx_positions = np.repeat(np.array(batch.positions, np.int32)[:, None], 2, axis=1)
        batch.yx_positions[start:stop] += np.indices(grid, np.int32).reshape(2, -1).T
    runner = backend.compile(model.graph, RunnerOptions(pages, kv_format))
    return log_probabilities(np.array([scores.all_logits for scores in runner.start(batch).collect().scores]))


def sampled(values):
    """Gives the few of an array's values that a record keeps. The stride is a prime, so it meets all columns."""
    return [round(float(each), 5) for each in values.ravel()[:: 23 if values.size < 4000 else 47]]
