"""Takes one tile through the tower, some rows of one part at a time. No result depends on how the rows are cut."""

import time
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from llmsrv.backend import Batch, Runner, Span
from llmsrv.graph import HIDDEN, Floats
from llmsrv.graph.tower import Pass, Passes, Tower
from llmsrv.kv.block_table import pages_for
from llmsrv.media.tile import Pixels, Tile

_FIRST_ROWS = 16  # of a part that has not been timed
_LEAST_ROWS, _MOST_ROWS = 4, 4096
_GOOD_MULTIPLES = (96, 48, 16, 4)  # kernels waste least on the first


class RowCosts:
    """Learns from the clock how many rows of each part fit in a given time."""

    def __init__(self) -> None:
        self._timed: dict[int, tuple[float, int]] = {}  # by part: a row's seconds, and the rows of that pass

    def rows_within(self, seconds: float, work: Pass) -> int:
        if work.part not in self._timed:
            return _FIRST_ROWS
        row_seconds, rows = self._timed[work.part]
        row_seconds *= max(1, len(work.rows) / rows)  # each row may attend to all the others
        fitting = max(_LEAST_ROWS, int(min(_MOST_ROWS, seconds / row_seconds)))
        return next(fitting - fitting % each for each in _GOOD_MULTIPLES if each <= fitting)

    def observe(self, work: Pass, rows: int, seconds: float) -> None:
        self._timed[work.part] = max(seconds, 1e-6) / rows, len(work.rows)


class Encoding:
    def __init__(self, tile: Tile, tower: Tower, pages: list[int], wake: Callable[[], None]) -> None:
        """Asks for the pixels, and calls `wake` on any thread once they have come. `pages` are its own to use."""
        self.tile = tile
        self.pages = pages
        self._tower = tower
        self._pixels: Future[Pixels] | None = tile.pixels()
        self._pixels.add_done_callback(lambda _: wake())
        self._passes: Passes | None = None
        self._work: Pass | None = None
        self._results: Floats | None = None  # of this pass
        self._done = self._windows_done = 0  # of this pass

    @property
    def is_ready(self) -> bool:
        return self._pixels is None or self._pixels.done()

    def close(self) -> None:
        if self._pixels:
            self._pixels.cancel()

    def step(self, runner: Runner, costs: RowCosts, seconds: float) -> Floats | None:
        """Does the host's next work, or rows for about this long. Gives the embeddings if that was the last."""
        if self._work and self._done < len(self._work.rows):
            self._run(self._work, runner, costs, seconds)
            return None
        results, self._results, self._work, self._done, self._windows_done = self._results, None, None, 0, 0
        if self._pixels:
            self._passes, self._pixels = self._tower.encode(self._pixels.result()), None
        assert self._passes
        try:
            self._work = next(self._passes) if results is None else self._passes.send(results)
        except StopIteration as end:
            return np.array(end.value, np.float32)  # a view would keep more memory than the cache counts
        return None

    def _run(self, work: Pass, runner: Runner, costs: RowCosts, seconds: float) -> None:
        started, total = time.perf_counter(), len(work.rows)
        most = min(costs.rows_within(seconds, work), total - self._done)
        if len(work.windows):
            spans = self._next_windows(work, most)
        else:
            spans = [Span(self._done, most, self.pages[: pages_for(total)], seen=total)]
        own = slice(self._done, self._done + sum(span.length for span in spans))
        yx = None if work.yx_positions is None else np.ascontiguousarray(work.yx_positions[own], np.int32)
        inputs = {HIDDEN: np.ascontiguousarray(work.rows[own], np.float32)}
        found = runner.start(Batch(spans=spans, inputs=inputs, yx_positions=yx, part=work.part)).collect()
        if self._results is None:
            self._results = np.empty((total, found.outputs[HIDDEN].shape[1]), np.float32)
        self._results[own], self._done = found.outputs[HIDDEN], own.stop
        costs.observe(work, own.stop - own.start, time.perf_counter() - started)

    def _next_windows(self, work: Pass, most: int) -> list[Span]:
        """Takes at least one window, and as many as fit the rows and the pages."""
        spans: list[Span] = []
        page = 0
        for length in map(int, work.windows[self._windows_done :]):
            if spans and (length > most or page + pages_for(length) > len(self.pages)):
                break
            spans.append(Span(0, length, self.pages[page : page + pages_for(length)]))
            most, page = most - length, page + pages_for(length)
        self._windows_done += len(spans)
        return spans
