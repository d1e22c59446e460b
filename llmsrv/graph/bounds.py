"""Checks a batch before a device sees it, since a stray index there corrupts memory and raises nothing."""

from llmsrv.graph.backend import RunnerOptions
from llmsrv.graph.batch import PAGE_TOKENS, Batch
from llmsrv.graph.ops import Graph, Linear, Rows
from llmsrv.graph.weights import Bytes, Ints


class Bounds:
    """What a runner of this graph can be asked. The checks raise ValueError."""

    def __init__(self, graph: Graph, options: RunnerOptions) -> None:
        self._width = graph.width
        self._cells = options.pages * PAGE_TOKENS
        self._cell_bytes = options.kv_format.cell_bytes(graph)
        self._tokens = next((op.table.rows for op in graph.embed if isinstance(op, Rows)), None)
        self._logits = next((op.weight.rows for op in reversed(graph.head) if isinstance(op, Linear)), graph.width)

    def check(self, batch: Batch) -> int:
        """How many cells, from the first on, the batch may touch."""
        reach = rows = 0
        for move in batch.moves:
            if min(move.source, move.target, move.length) < 0:
                raise ValueError("a move lies outside the pool")
            reach = max(reach, move.source + move.length, move.target + move.length)
        for span in batch.spans:
            end = span.position + span.length
            if span.position < 0 or span.length < 1 or end > len(span.pages) * PAGE_TOKENS:
                raise ValueError("a span is empty or runs past its page table")
            used = span.pages[: -(-end // PAGE_TOKENS)]
            if min(used) < 0:
                raise ValueError("a page lies outside the pool")
            reach, rows = max(reach, (max(used) + 1) * PAGE_TOKENS), rows + span.length
        if reach > self._cells:
            raise ValueError("a page or a move lies outside the pool")
        self._check_input(batch, rows)
        if not all(0 <= row < rows for row in (*(want.row for want in batch.wants), *batch.state_rows)):
            raise ValueError("a wanted row lies outside the batch")
        for want in batch.wants:
            if min(want.top_k, want.report or 0) < 0:
                raise ValueError("a count of candidates lies outside the vocabulary")
            if want.allowed is not None and 32 * len(want.allowed) < self._logits:
                raise ValueError("a mask is shorter than the vocabulary")
        return reach

    def check_cells(self, cells: Ints, data: Bytes | None = None) -> None:
        if len(cells) and not 0 <= cells.min() <= cells.max() < self._cells:
            raise ValueError("a cell lies outside the pool")
        if data is not None and data.shape != (len(cells), self._cell_bytes):
            raise ValueError("the KV data does not match its cells")

    def _check_input(self, batch: Batch, rows: int) -> None:
        if self._tokens is None:
            if rows and (batch.hidden is None or batch.hidden.shape != (rows, self._width)):
                raise ValueError("the hidden states do not match the spans")
        elif len(batch.tokens) != rows:
            raise ValueError("the tokens do not match the spans")
        elif rows and not 0 <= min(batch.tokens) <= max(batch.tokens) < self._tokens:
            raise ValueError("a token lies outside the vocabulary")
