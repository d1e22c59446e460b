"""Plans a step's attention on the host, once for all layers: which rows read which cells, and by what means.

A slice of the pool costs nothing, but serves one sequence. A gather copies its cells, but lets many sequences share
one call. So long or lone streams are sliced, and crowds of short ones are gathered.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmsrv.backend import Span, cells_of
from llmsrv.graph import CacheKind, Ints

_FEW_STREAMS = 2
_LONG_CELLS = 1024  # an estimate of where copying a stream's cells costs as much as a call of its own
_MOST_SPREAD = 4  # a masked slice may be this many times longer than what it reads
_MOST_GATHERED_CELLS = 1 << 15
_ROWS_BY_DISTANCE = 256


class AttentionCall(NamedTuple):
    """Describes one call of attention."""

    rows: slice | Ints
    cells: slice | Ints  # of one sequence, or [cells, streams] with one row for each stream
    mask: NDArray[np.bool_] | Literal["causal"] | None
    first_distance: int = 0  # from the first row to the first cell, in a call of plan_by_distance


def as_run(numbers: Ints) -> slice | Ints:
    """Gives the same selection, as a slice if it can be one."""
    first, count = int(numbers[0]), len(numbers)
    is_run = numbers[-1] == first + count - 1 and (count < 3 or bool((np.diff(numbers) == 1).all()))
    return slice(first, first + count) if is_run else numbers


def plan_calls(
    spans: Sequence[Span], window: int | None, *, causal: bool = True, images_both_ways: bool = False
) -> list[AttentionCall]:
    if causal and images_both_ways:
        spans = [piece for span in spans for piece in (span.pieces() if span.images else [span])]
    calls: list[AttentionCall] = []
    crowd: list[tuple[int, Ints]] = []
    few, row = sum(span.length == 1 for span in spans) <= _FEW_STREAMS, 0
    for span in spans:
        first = max(0, span.position + 1 - window) if window else 0
        table = span.table(CacheKind.WINDOW if window else CacheKind.FULL)
        end = span.position + span.length if causal else span.reach
        cells, rows = cells_of(table, first, end), slice(row, row + span.length)
        if span.length > 1 and causal and not (images_both_ways and span.images):
            calls.append(AttentionCall(rows, as_run(cells), _prompt_mask(span.length, len(cells), window)))
        elif span.length > 1:
            calls.append(AttentionCall(rows, as_run(cells), _both_ways_mask(span, first, end, window)))
        elif (few or len(cells) >= _LONG_CELLS) and (call := _sliced(rows, cells)):
            calls.append(call)
        else:
            crowd.append((row, cells))
        row += span.length
    return [*calls, *map(_gathered, _of_like_length(crowd))]


def plan_by_distance(spans: Sequence[Span], radius: int | None) -> list[AttentionCall]:
    """Plans attention that is not causal in blocks of rows, so that each reads only the cells within its radius."""
    calls, row = [], 0
    for span in spans:
        end = span.reach
        reach = end if radius is None else radius
        for start in range(span.position, span.position + span.length, _ROWS_BY_DISTANCE):
            stop = min(start + _ROWS_BY_DISTANCE, span.position + span.length)
            first, beyond = max(0, start - reach), min(end, stop + reach)
            seen = np.abs(np.arange(first, beyond) - np.arange(start, stop)[:, None]) <= reach
            cells = as_run(cells_of(span.table(CacheKind.FULL), first, beyond))
            calls.append(AttentionCall(slice(row, row + stop - start), cells, seen, first - start))
            row += stop - start
    return calls


def row_order(calls: Sequence[AttentionCall]) -> Ints | None:
    """Says where each row of the batch is among the calls' results, end to end, or gives None if all are in place."""
    rows = np.concatenate([np.r_[call.rows] for call in calls])
    return None if isinstance(as_run(rows), slice) else np.argsort(rows).astype(np.int32)


def _prompt_mask(rows: int, cells: int, window: int | None) -> NDArray[np.bool_] | Literal["causal"]:
    if not window or cells <= window:
        return "causal"
    behind = np.arange(cells - rows, cells)[:, None] - np.arange(cells)
    return (behind >= 0) & (behind < window)


def _both_ways_mask(span: Span, first: int, end: int, window: int | None) -> NDArray[np.bool_] | None:
    """Hides only the cells that lie before each row's window."""
    if not window or span.position + span.length - first <= window:
        return None
    return np.arange(span.position, span.position + span.length)[:, None] - np.arange(first, end) < window


def _sliced(rows: slice, cells: Ints) -> AttentionCall | None:
    """Covers one token's cells with a slice and masks the others, since their order does not matter."""
    low, high = int(cells.min()), int(cells.max()) + 1
    if high - low == len(cells):
        return AttentionCall(rows, slice(low, high), None)
    if high - low > _MOST_SPREAD * len(cells):
        return None
    mask = np.zeros(high - low, np.bool_)
    mask[cells - low] = True
    return AttentionCall(rows, slice(low, high), mask)


def _of_like_length(crowd: list[tuple[int, Ints]]) -> Iterator[list[tuple[int, Ints]]]:
    """Yields groups in which padding to the longest at most about doubles a stream."""
    group: list[tuple[int, Ints]] = []
    for stream in sorted(crowd, key=lambda stream: -len(stream[1])):
        longest = len(group[0][1]) if group else 0
        if longest > 2 * len(stream[1]) + 64 or longest * (len(group) + 1) > _MOST_GATHERED_CELLS:
            yield group
            group = []
        group.append(stream)
    if group:
        yield group


def _gathered(group: list[tuple[int, Ints]]) -> AttentionCall:
    group = sorted(group, key=lambda stream: stream[0])
    lengths = np.array([len(cells) for _, cells in group])
    # Streams go on the second axis: only then can Metal's kernel read the result without copying it again.
    table = np.zeros((lengths.max(), len(group)), np.int32)
    for column, (_, cells) in enumerate(group):
        table[: len(cells), column] = cells
    mask = np.arange(len(table)) < lengths[:, None, None, None]
    return AttentionCall(as_run(np.array([row for row, _ in group], np.int32)), table, None if mask.all() else mask)
