"""Which window pages and checkpoints are worth storing with some tokens, and how they come back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from llmsrv.backend import PAGE_TOKENS, cells_of
from llmsrv.graph import CacheKind, Ints
from llmsrv.kv.block_table import BlockTable, pages_for
from llmsrv.kv.cache import KvCache
from llmsrv.kv.index import Match
from llmsrv.kv.pool import Page
from llmsrv.kv.states import States, place_of
from llmsrv.kv.store.file_format import BLOCK_TOKENS
from llmsrv.kv.stored_kv import SideRecord

# A slot goes on from its end; from the resume point before that, where a template rewrites the reply; and from this
# far before that point, where a document is asked another question.
_QUESTION_TOKENS = 256


class Part(NamedTuple):
    kind: CacheKind
    position: int  # as in SideRecord
    cells: int


def parts_of_slot(cache: KvCache, match: Match, image_end: int = 0) -> list[Part]:
    """Lists what to save with a resumable match. The latest come last, and so stay if a restore lacks room for all.

    It can also go on from `image_end`, where the last image is asked another question.
    """
    parts, pages, length = [], match.pages, match.length
    checkpoints = _checkpoints_of_slot(cache.states, pages, length) if cache.states and length else []
    questions = [image_end] if 0 < image_end <= length else []
    if cache.states and questions and cache.states.checkpoint(pages, image_end):
        checkpoints = sorted({*checkpoints, image_end})
    if windows := cache.windows:
        near_resume_point = [
            at + 1
            for at in range(windows.first_seen(length))
            if windows.window_page(pages[at])[1] in windows.evict_last
        ]
        reach = pages_for(windows.window + _QUESTION_TOKENS) + 3
        ends = [*near_resume_point[-1:], *map(pages_for, checkpoints + questions), len(pages)]
        places = sorted({at for end in ends for at in range(max(0, end - reach), end)})
        parts += _window_parts(cache, pages, places, length)
    return parts + [Part(CacheKind.STATE, position, 1) for position in checkpoints]


def _checkpoints_of_slot(states: States, pages: Sequence[Page], length: int) -> list[int]:
    held = {
        at * PAGE_TOKENS + count: state for at, page in enumerate(pages) for count, state in states.on(page).items()
    }
    resume_point = max((at for at, state in held.items() if state in states.evict_last and at < length), default=length)
    earlier = max((at for at in held if at <= resume_point - _QUESTION_TOKENS), default=resume_point)
    return sorted({earlier, resume_point, length})


def parts_of_block(cache: KvCache, pages: Sequence[Page], start: int, stop: int) -> list[Part]:
    """Lists what it takes to go on from `stop`, as far as that lies after `start`."""
    parts = []
    if windows := cache.windows:
        first = max(start // PAGE_TOKENS, windows.first_seen(stop - 1))  # a prompt's last token is computed again
        parts += _window_parts(cache, pages, range(first, pages_for(stop)), stop)
    if cache.states:
        parts.append(Part(CacheKind.STATE, stop, 1))
    return parts


def find_cells(cache: KvCache, pages: Sequence[Page], part: Part) -> Ints | None:
    """Finds the cells that hold a part, or gives None if it has been evicted."""
    first, end = part.position // PAGE_TOKENS, part.position + part.cells
    if part.kind is CacheKind.STATE:
        state = (
            cache.states and pages_for(part.position) <= len(pages) and cache.states.checkpoint(pages, part.position)
        )
        return np.array([state.number], np.int32) if state else None
    assert cache.windows
    window_pages = [cache.windows.window_page(page) for page in pages[first : pages_for(end)]]
    if sum(count for count, _ in window_pages) < part.cells or any(
        count < PAGE_TOKENS for count, _ in window_pages[:-1]
    ):
        return None
    return cells_of([window_page.number for _, window_page in window_pages if window_page], 0, part.cells)


@contextmanager
def room_for(cache: KvCache, table: BlockTable, record: SideRecord, stop: int) -> Iterator[Ints]:
    """Yields cells for as much of a record as lies before `stop`, if there is room, and then attaches them."""
    if record.kind is CacheKind.STATE:
        homes = [place_of(record.position)] if record.position <= stop else []
    else:
        end = min(stop, record.position + len(record.data))
        starts = range(record.position, end, PAGE_TOKENS)
        homes = [(start // PAGE_TOKENS, min(PAGE_TOKENS, end - start)) for start in starts]
    pool = cache.states if record.kind is CacheKind.STATE else cache.windows
    assert pool
    items = [pool.allocate() for _ in homes] if len(homes) <= pool.available else []
    numbers = [item.number for item in items]
    try:
        if record.kind is CacheKind.STATE or not items:
            yield np.array(numbers, np.int32)
        else:
            yield cells_of(numbers, 0, sum(count for _, count in homes))
        for item, (at, count) in zip(items, homes, strict=False):
            pool.attach(item, table.pages[at], count)
    finally:
        for item in items:
            pool.unuse(item, evict_last=True)


def _window_parts(cache: KvCache, pages: Sequence[Page], places: Sequence[int], length: int) -> list[Part]:
    """Runs of the pages at these places, each within one block."""
    assert cache.windows
    parts: list[Part] = []
    for at in places:
        start = at * PAGE_TOKENS
        if not (count := min(cache.windows.window_page(pages[at])[0], length - start)):
            continue
        if parts and parts[-1].position + parts[-1].cells == start and start % BLOCK_TOKENS:
            parts[-1] = parts[-1]._replace(cells=parts[-1].cells + count)
        else:
            parts.append(Part(CacheKind.WINDOW, start, count))
    return parts
