"""Moves KV between the pool and the disk, a block at a time, so that other streams keep flowing."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TypeVar

from llmsrv.backend import Batch, cells_of
from llmsrv.backend.remote import Remote
from llmsrv.engine.runner_guard import Guard, PoolLostError
from llmsrv.engine.sequence import Sequence
from llmsrv.engine.stats import Stats
from llmsrv.graph import Bytes
from llmsrv.kv import side_records
from llmsrv.kv.block_table import Lease
from llmsrv.kv.cache import KvCache
from llmsrv.kv.pool import Page
from llmsrv.kv.slots import Contents
from llmsrv.kv.store.disk_tier import DiskTier, Payload
from llmsrv.kv.store.file_format import BLOCK_TOKENS
from llmsrv.kv.stored_kv import Extra, StoredKv

log = logging.getLogger(__name__)

T = TypeVar("T")

# Runs a job on another thread, then runs the function that it returns on the engine's.
Background = Callable[[Callable[[], Callable[[], None]]], None]


class Transfers:
    def __init__(
        self,
        runner: Guard,
        remote: Remote | None,
        cache: KvCache,
        stats: Stats,
        disk: DiskTier | None,
        *,
        background: Background,
        recovering: Callable[[], AbstractContextManager[None]],
        on_loaded: Callable[[Sequence], None],
    ) -> None:
        """`recovering` catches PoolLostError, and starts every sequence again."""
        self._runner = runner
        self._remote = remote
        self._cache = cache
        self._stats = stats
        self._disk = disk
        self._background = background
        self._recovering = recovering
        self._on_loaded = on_loaded
        # A transfer has failed. Sequences do without until the engine is idle, or each replay would fail the same way.
        self.suspended = False

    @property
    def _matches_files(self) -> bool:
        return not self._remote or self._remote.keeps_numerics

    def load(self, sequence: Sequence) -> None:
        """Starts to fill a newly admitted sequence's pages from its slot file or the disk tier, if either helps."""
        assert sequence.lease
        lease, stored = sequence.lease, sequence.stored
        if stored is None and self._disk and sequence.may_reuse:
            stored = self._disk.find(sequence.history, sequence.root)
        stop = min(stored.length, sequence.loadable) if stored and self._matches_files and not self.suspended else 0
        if sequence.just_loaded or not stored or stop <= lease.held:
            sequence.just_loaded = False
            return
        lease.loading = True
        self._cache.hollow_out(lease)
        if lease.hollow:
            self._fetch_extra(sequence, lease, stored, stored.extras(stop), stop)
        else:
            self._fetch(sequence, lease, stored, lease.held // BLOCK_TOKENS, stop)

    def spill(self, sequence: Sequence) -> None:
        """Hands full blocks to the disk tier while the sequence still holds them, so none is evicted unwritten."""
        lease = sequence.lease
        if not self._disk or not lease or lease.private or not sequence.request.reuse_cache:
            return
        if self._matches_files and not self.suspended:
            self._disk.keep(sequence.history, sequence.disk_keys, lease, partial(self._export_entry, lease))

    def plan_export(self, contents: Contents) -> tuple[int, list[side_records.Part]]:
        """Finds how many of a slot's tokens a file can bring back without computing, and what more that takes."""
        match = self._cache.resumable(self._cache.index.match(contents.tokens, len(contents.tokens), contents.root))
        return match.length, side_records.parts_of_slot(self._cache, match)

    def export_block(self, contents: Contents, length: int, index: int) -> Bytes | None:
        """Gives as much of one block of the first `length` tokens as the cache has."""
        start = index * BLOCK_TOKENS
        match = self._cache.index.match(contents.tokens, min(length, start + BLOCK_TOKENS), contents.root)
        if match.length > start and self._matches_files:
            with self._recovering():
                self._settle()
                return self._runner.export_kv(cells_of([page.number for page in match.pages], start, match.length))
        return None

    def export_extra(self, contents: Contents, length: int, part: side_records.Part) -> Extra | None:
        match = self._cache.index.match(contents.tokens, length, contents.root)
        if match.length == length and self._matches_files:
            with self._recovering():
                self._settle()
                return self._export_part(match.pages, part)
        return None

    def _export_part(self, pages: list[Page], part: side_records.Part) -> Extra | None:
        cells = side_records.find_cells(self._cache, pages, part)
        return None if cells is None else Extra(part.kind, part.position, self._runner.export_kv(cells, part.kind))

    def _export_entry(self, lease: Lease, start: int, stop: int) -> Payload:
        with self._suspending():
            if self._cache.states:  # one of the moves may make the checkpoint
                self._settle()
            found = (
                self._export_part(lease.pages, part)
                for part in side_records.parts_of_block(self._cache, lease.pages, start, stop)
            )
            return self._runner.export_kv(cells_of(lease.table, start, stop)), list(filter(None, found))

    def _fetch_extra(
        self, sequence: Sequence, lease: Lease, stored: StoredKv, rest: Iterator[Extra], stop: int
    ) -> None:
        """These come before the blocks, so that each page has its own by the time that others can find it."""

        def take(extra: Extra | None) -> None:
            if extra is None:
                return self._fetch(sequence, lease, stored, lease.held // BLOCK_TOKENS, stop)
            self._fetch_extra(sequence, lease, stored, rest, stop)
            with side_records.room_for(self._cache, lease, extra, stop) as cells:
                return self._runner.import_kv(cells, extra.data[: len(cells)], extra.kind)

        self._read(sequence, lease, lambda: next(rest, None), take)

    def _fetch(self, sequence: Sequence, lease: Lease, stored: StoredKv, index: int, stop: int) -> None:
        def take(data: Bytes | None) -> None:
            start = index * BLOCK_TOKENS
            end = min(stop, start + BLOCK_TOKENS)
            lease.loading = data is not None and end < stop
            if lease.loading:
                self._fetch(sequence, lease, stored, index + 1, stop)  # read on while this block is copied
            if data is not None:
                self._runner.import_kv(cells_of(lease.table, lease.held, end), data[lease.held - start : end - start])
                self._stats.loaded_tokens += end - lease.held
                self._cache.advance(lease, sequence.history, end - lease.held)
            if not lease.loading:
                self._on_loaded(sequence)

        self._read(sequence, lease, partial(stored.block, index), take)

    def _read(self, sequence: Sequence, lease: Lease, read: Callable[[], T], take: Callable[[T | None], None]) -> None:
        """`read` runs off the engine's thread, and `take` on it, with None if that failed."""

        def job() -> Callable[[], None]:
            try:
                return partial(hand_over, read())
            except Exception as error:
                log.warning("stored KV is unusable and will be computed again: %s", error)
                return partial(hand_over, None)

        def hand_over(found: T | None) -> None:
            if sequence.lease is lease:  # unless it ended or was preempted meanwhile
                with self._recovering(), self._suspending():
                    self._settle()
                    take(found)

        self._background(job)

    def _settle(self) -> None:
        """Does the pending moves, so that pages may be exported or imported."""
        if moves := self._cache.take_moves():
            self._runner.run(Batch(moves=moves))

    @contextmanager
    def _suspending(self) -> Iterator[None]:
        try:
            yield
        except PoolLostError as error:
            self.suspended |= not error.lost_worker
            raise
