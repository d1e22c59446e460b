"""Moves KV between the pool and the disk, a block at a time, so that other streams keep flowing."""

import logging
from collections.abc import Callable
from functools import partial

from llmsrv.engine.sequence import Sequence
from llmsrv.engine.stats import Stats
from llmsrv.graph import Bytes, Runner, cells_of
from llmsrv.kv.cache import KvCache, Lease
from llmsrv.kv.disk import DiskTier
from llmsrv.kv.kvfile import BLOCK_TOKENS
from llmsrv.kv.stored import StoredKv

log = logging.getLogger(__name__)

# Runs a job on another thread, then runs the function that it returns on the engine's.
Background = Callable[[Callable[[], Callable[[], None]]], None]


class Transfers:
    def __init__(
        self,
        runner: Runner,
        cache: KvCache,
        stats: Stats,
        disk: DiskTier | None,
        *,
        background: Background,
        settle: Callable[[], bool],
        on_loaded: Callable[[Sequence], None],
    ) -> None:
        self._runner = runner
        self._cache = cache
        self._stats = stats
        self._disk = disk
        self._background = background
        self._settle = settle
        self._on_loaded = on_loaded

    def load(self, sequence: Sequence) -> None:
        """Starts to fill a newly admitted sequence's pages from its slot file or the disk tier, if either helps."""
        assert sequence.lease
        stored = sequence.stored
        if stored is None and self._disk and sequence.may_reuse:
            stored = self._disk.find(sequence.history)
        stop = min(stored.length, sequence.loadable) if stored else 0
        if stored and stop > sequence.held:
            sequence.lease.loading = True
            self._fetch(sequence, sequence.lease, stored, sequence.held // BLOCK_TOKENS, stop)

    def spill(self, sequence: Sequence) -> None:
        """Hands full blocks to the disk tier while the sequence still holds them, so none is evicted unwritten."""
        lease = sequence.lease
        if self._disk and lease and not lease.shifted and sequence.request.reuse_cache:
            self._disk.keep(sequence.history, sequence.disk_keys, lease.held, partial(self._export, lease.table))

    def export_block(self, tokens: list[int], index: int) -> Bytes | None:
        """As much of this block as the cache has."""
        start = index * BLOCK_TOKENS
        match = self._cache.index.match(tokens, min(len(tokens), start + BLOCK_TOKENS))
        if match.length <= start or not self._settle():
            return None
        return self._export([page.number for page in match.pages], start, match.length)

    def _export(self, table: list[int], start: int, stop: int) -> Bytes:
        return self._runner.export_kv(cells_of(table, start, stop))

    def _fetch(self, sequence: Sequence, lease: Lease, stored: StoredKv, index: int, stop: int) -> None:
        def read() -> Callable[[], None]:
            try:
                data = stored.block(index)
            except Exception as error:
                log.warning("stored KV is unusable and will be computed again: %s", error)
                data = None
            return partial(take, data)

        def take(data: Bytes | None) -> None:
            if sequence.lease is not lease or not self._settle():
                return  # it ended or was preempted meanwhile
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

        self._background(read)
