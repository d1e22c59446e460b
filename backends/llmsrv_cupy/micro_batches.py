"""Cuts a batch into micro-batches that fit the device's buffers, and builds the table of integers that each reads.

Whatever changes from step to step is in the table, and a table's layout depends only on its padded number of rows.
So a recorded graph serves every batch of about that size.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from llmsrv.backend import PAGE_TOKENS, Batch, Span
from llmsrv.graph import CacheKind, Graph, Ints
from llmsrv_cupy.weights import ceil_div

MICRO_BATCH_ROWS = 512
SLOTS_PER_ROW = 4  # of partial results of attention; a row has one for each block that attends for it
EVERYTHING = 2**30  # the window of a layer that has none
_CHUNK = 256  # these three are as in kernels/attention.cu
_ITEM_QUERIES = 64
_ITEM_WORDS = 10
_SHORT_SPAN = 64  # a longer one fills the device without splitting its context


class Pattern(NamedTuple):
    """Holds what decides how a layer's attention is divided. Layers that agree in it share one plan."""

    group: int  # query heads for each KV head
    window: int
    causal: bool = True

    @property
    def kind(self) -> CacheKind:
        return CacheKind.FULL if self.window == EVERYTHING else CacheKind.WINDOW


class MicroBatch(NamedTuple):
    first: int  # row of the batch
    rows: int
    table: Ints


def padded(rows: int) -> int:
    return 1 << (rows - 1).bit_length() if rows <= 32 else ceil_div(rows, 32) * 32


def micro_batch_rows(graph: Graph) -> int:
    """Gives the most rows of a micro-batch, which an encoder's whole input must fit."""
    return max(MICRO_BATCH_ROWS, padded(graph.longest_input or 1))


class Layout(NamedTuple):
    """Gives the word offsets in the table of a micro-batch of this many rows, with padding. Tokens come first."""

    rows: int

    @property
    def positions(self) -> int:
        return self.rows

    @property
    def token_types(self) -> int:
        return 2 * self.rows

    @property
    def cache_indices(self) -> int:
        return 3 * self.rows

    def cells(self, kind: CacheKind) -> int:
        return (4 + kind) * self.rows

    @property
    def visits(self) -> int:
        """Locates each row's Visit, which is three words; see kernels/visit.cuh."""
        return 6 * self.rows

    def plan(self, pattern: int) -> int:
        """Locates the number of attention items, and where they are."""
        return 9 * self.rows + pattern * (self.rows + 3)

    def slots(self, pattern: int) -> int:
        return self.plan(pattern) + 2


class Planner:
    def __init__(self, patterns: Sequence[Pattern], pages: int, graph: Graph) -> None:
        self._patterns = patterns
        self._kinds = sorted({pattern.kind for pattern in patterns})
        self._page_words = max(4 * pages, 1 << 16)  # sequences share pages, so their tables may outgrow the pool
        self._rows = micro_batch_rows(graph)
        self._keeps_spans_whole = bool(graph.longest_input)
        self._is_recurrent = bool(graph.recurrent)

    @property
    def table_words(self) -> int:
        items = sum(SLOTS_PER_ROW * self._rows * ceil_div(pattern.group, _ITEM_QUERIES) for pattern in self._patterns)
        return Layout(self._rows).plan(len(self._patterns)) + len(self._kinds) * self._page_words + _ITEM_WORDS * items

    def micro_batches(self, batch: Batch) -> list[MicroBatch]:
        found, first = [], 0
        for spans in self._cut(batch.spans):
            own = slice(first, first + sum(span.length for span in spans))
            found.append(MicroBatch(first, own.stop - first, self._table(spans, batch, own)))
            first = own.stop
        return found

    def _cut(self, spans: Sequence[Span]) -> Iterator[list[Span]]:
        """Yields the spans of each micro-batch, with only the pages that attention needs."""
        taken: list[Span] = []
        rows = words = 0
        for span in spans:
            if self._patterns and span.position + span.length > self._page_words * PAGE_TOKENS:
                raise ValueError("a span reaches outside the pool")
            if self._keeps_spans_whole and span.length > self._rows:
                raise ValueError("a span is longer than the model takes")
            done = 0
            while left := span.length - done:
                count = min(left, self._rows - rows)
                needed = ceil_div(span.position + done + count, PAGE_TOKENS) if self._patterns else 0
                if count and words + needed <= self._page_words and (count == left or not self._keeps_spans_whole):
                    saves = [(after - done, state) for after, state in span.saves if done < after <= done + count]
                    tables = span.pages[:needed], span.window_pages and span.window_pages[:needed]
                    taken.append(Span(span.position + done, count, *tables, span.state, saves))
                    done, rows, words = done + count, rows + count, words + needed
                else:
                    yield taken
                    taken, rows, words = [], 0, 0
        if taken:
            yield taken

    def _table(self, spans: list[Span], batch: Batch, own: slice) -> Ints:
        starts, lengths, page_counts = np.array([(each.position, each.length, len(each.pages)) for each in spans]).T
        span_of_row, offsets = _spread(lengths)
        rows = len(offsets)
        layout = Layout(padded(rows))
        fixed = np.zeros(layout.plan(len(self._patterns)), np.int32)
        indices = starts[span_of_row] + offsets
        for start, words in (
            (0, batch.tokens[own]),
            (layout.positions, batch.positions[own] if len(batch.positions) else indices),
            (layout.token_types, batch.token_types[own]),
            (layout.cache_indices, indices),
        ):
            fixed[start : start + len(words)] = words
        if self._is_recurrent:
            _note_visits(fixed[layout.visits : layout.plan(0)].reshape(-1, 3), spans)

        parts, first_pages, tables = [fixed], page_counts.cumsum() - page_counts, {}
        for kind in self._kinds:
            pages = np.fromiter(chain.from_iterable(span.table(kind) for span in spans), np.int32, page_counts.sum())
            cells = fixed[layout.cells(kind) : layout.cells(kind) + layout.rows]
            cells[:rows] = (
                pages[first_pages[span_of_row] + indices // PAGE_TOKENS] * PAGE_TOKENS + indices % PAGE_TOKENS
            )
            cells[rows:] = -1
            tables[kind] = first_pages + sum(map(len, parts))
            parts.append(pages)
        for index, pattern in enumerate(self._patterns):
            items, slot_ends = _attention_items(
                pattern, starts, lengths, tables[pattern.kind], SLOTS_PER_ROW * self._rows
            )
            fixed[layout.plan(index) : layout.slots(index)] = len(items), sum(map(len, parts))
            ends = fixed[layout.slots(index) + 1 : layout.plan(index + 1)]
            ends[:rows], ends[rows:] = slot_ends, slot_ends[-1]
            parts.append(items.ravel())
        return np.concatenate(parts)


def _note_visits(visits: Ints, spans: list[Span]) -> None:
    visits[:, 2], row = -1, 0
    for span in spans:
        visits[row, :2] = span.length, span.state
        for after, state in span.saves:
            visits[row + after - 1, 2] = state
        row += span.length


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """Lays runs of these lengths end to end, and gives each element's run and its place in that."""
    runs = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return runs, np.arange(len(runs), dtype=np.int32) - (counts.cumsum() - counts)[runs]


def _attention_items(pattern: Pattern, starts: Ints, lengths: Ints, pages: Ints, most_slots: int) -> tuple[Ints, Ints]:
    """Gives the attention items, and where each row's slots end.

    A short span gets a block for each chunk of its context, as far as slots last. Chunks must be folded first to
    last, so only the first block can take more than one.
    """
    low = np.maximum(starts + 1 - pattern.window, 0) // _CHUNK
    end = (starts + lengths - 1) // _CHUNK + 1
    short = lengths <= _SHORT_SPAN
    share = 1 + (most_slots - lengths.sum()) // max(1, lengths[short].sum())
    parts = np.where(short, np.minimum(end - low, share), 1)
    queries = lengths * pattern.group
    span, place = _spread(parts * ((queries + _ITEM_QUERIES - 1) // _ITEM_QUERIES))
    tile, part = np.divmod(place, parts[span])
    first_query, end_chunk = tile * _ITEM_QUERIES, (end - parts + 1)[span] + part
    slots = parts * lengths
    seen_anyway = np.zeros_like(starts) if pattern.causal else starts + lengths - 1
    fields = (
        (lengths.cumsum() - lengths)[span],
        starts[span],
        first_query,
        np.minimum(queries[span] - first_query, _ITEM_QUERIES),
        pages[span],
        np.where(part, end_chunk - 1, low[span]),
        end_chunk,
        (slots.cumsum() - slots)[span] + part,
        parts[span],
        seen_anyway[span],
    )
    return np.array(fields, np.int32).T, parts.repeat(lengths).cumsum()
