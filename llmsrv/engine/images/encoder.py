"""Decides which tiles the tower encodes, and hands their embeddings to the decoder's steps.

A tile is encoded only once a running sequence is about to compute its rows, so one whose KV is cached never is.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np

from llmsrv.backend import Runner
from llmsrv.engine.images.embeddings import EmbeddingCache, TileKey
from llmsrv.engine.images.encoding import Encoding, RowCosts
from llmsrv.engine.sequence import Sequence, Status
from llmsrv.engine.stats import Stats
from llmsrv.graph import Floats
from llmsrv.graph.tower import Tower
from llmsrv.kv.block_table import pages_for
from llmsrv.media.tile import Tile
from llmsrv.system.errors import RequestError, ServerError, UnavailableError

log = logging.getLogger(__name__)

TILES_AT_ONCE = 2  # so that a large one does not keep every other waiting
_USUAL_CACHE_BYTES = 128 << 20
_LEAST_SHARE = 1 / 3  # of a turn; a shorter step would cost more than it does


def tower_pages(tower: Tower) -> int:
    """Counts the pages that the tower's runner needs."""
    return TILES_AT_ONCE * pages_for(tower.most_rows)


def cache_bytes(tower: Tower, embedding_width: int) -> int:
    return max(_USUAL_CACHE_BYTES, TILES_AT_ONCE * tower.most_tokens * embedding_width * 4)


@dataclass(frozen=True)
class CompiledTower:
    tower: Tower
    runner: Runner
    embedding_width: int  # the decoder's
    cache_bytes: int  # for embeddings


class ImageEncoder:
    def __init__(
        self,
        compiled: CompiledTower,
        stats: Stats,
        step_tokens: int,
        *,
        wake: Callable[[], None],
        fail: Callable[[Sequence, Exception], None],
    ) -> None:
        """Takes over the tower's runner. `wake` asks for another step, from any thread."""
        self.tower, self._runner, self._width = compiled.tower, compiled.runner, compiled.embedding_width
        self.cache = EmbeddingCache(compiled.cache_bytes)
        self.encodings: dict[TileKey, Encoding] = {}  # the one whose turn is next comes first
        self._stats = stats
        self._step_tokens = step_tokens
        self._wake = wake
        self._fail = fail
        self._costs = RowCosts()
        own = pages_for(self.tower.most_rows)
        self._free_pages = [list(range(first, first + own)) for first in range(0, tower_pages(self.tower), own)]
        self._wanted: dict[TileKey, tuple[Sequence, Tile]] = {}
        self._served: dict[str, int] = {}  # each tenant's last turn
        self._turns = count(1)

    @property
    def has_work(self) -> bool:
        return any(each.is_ready for each in self.encodings.values())

    def close(self) -> None:
        for key in list(self.encodings):
            self._end(key)
        self._runner.close()

    def encoded_rows(self, sequence: Sequence) -> int:
        """Counts a sequence's next rows, as far as the first tile that has no embeddings."""
        for row, each in sequence.media_ahead(self._step_tokens):
            if _key(sequence, each.tile) not in self.cache:
                return max(0, row)
        return self._step_tokens

    def embeddings(self, sequence: Sequence, tile: Tile) -> Floats:
        assert sequence.slot
        return self.cache.use(_key(sequence, tile), sequence.slot.number)

    def schedule(self, running: list[Sequence]) -> None:
        """Stops the encodings that no sequence waits for any more, and starts those for which there is room."""
        self._wanted = {}
        needed: set[TileKey] = set()
        for sequence in sorted(filter(_reads_tiles, running), key=self._rank):
            for _, each in sequence.media_ahead(self._step_tokens):
                if (key := _key(sequence, each.tile)) not in self.cache:
                    self._wanted.setdefault(key, (sequence, each.tile))
                    break
                needed.add(key)
        for key in [key for key in self.encodings if key not in self._wanted]:
            self._end(key)
        for key, (sequence, tile) in self._wanted.items():
            if key not in self.encodings and self._free_pages and self._may_join(sequence, tile):
                rows = tile.tokens + sum(each.tile.tokens for each in self.encodings.values())
                if not self.cache.make_room(rows * self._width * 4, needed):
                    return
                self.encodings[key] = Encoding(tile, self.tower, self._free_pages[-1], self._wake)
                self._free_pages.pop()
                self._served[sequence.ticket.tenant.name] = next(self._turns)

    def take_turn(self, seconds: float) -> None:
        """Works on one tile for about this long, or until it is done. Call it only if it `has_work`."""
        key = next(key for key, each in self.encodings.items() if each.is_ready)
        encoding = self.encodings[key] = self.encodings.pop(key)
        (sequence, _), started = self._wanted[key], time.perf_counter()
        assert sequence.slot
        try:
            embeddings = self._advance(encoding, seconds)
        except Exception as error:
            self._give_up(key, sequence, error)
            return
        finally:
            self._stats.encoding_seconds += time.perf_counter() - started
        if embeddings is not None:
            self._end(key)
            self.cache.add(key, embeddings, sequence.slot.number)
            self._stats.encoded_tiles += 1

    def _advance(self, encoding: Encoding, seconds: float) -> Floats | None:
        deadline, left = time.perf_counter() + seconds, seconds
        while (embeddings := encoding.step(self._runner, self._costs, left)) is None:
            if (left := deadline - time.perf_counter()) <= seconds * _LEAST_SHARE:
                return None
        if embeddings.shape != (encoding.tile.tokens, self._width):
            raise ValueError("the embeddings do not match the tile")
        if not np.isfinite(embeddings).all():
            raise ValueError("the embeddings overflowed")
        return embeddings

    def _give_up(self, key: TileKey, sequence: Sequence, error: Exception) -> None:
        """Fails one sequence. Any other that waits for the same tile tries for itself."""
        self._end(key)
        if not isinstance(error, RequestError | ServerError | UnavailableError):  # which are the pixels' own
            log.error("the vision tower failed (%r)", error)
            for other in list(self.encodings):  # since no page can be trusted
                self._end(other)
            error = ServerError(f"the vision tower failed on an image ({type(error).__name__}); see the server's log")
        self._fail(sequence, error)

    def _rank(self, sequence: Sequence) -> tuple[int, ...]:
        ticket = sequence.ticket
        return self._served.get(ticket.tenant.name, 0), ticket.priority, sequence.last_step, sequence.id

    def _may_join(self, sequence: Sequence, tile: Tile) -> bool:
        """Lets a tile share the tower's time only with another tenant's, or with a far larger one."""
        return all(
            self._wanted[key][0].ticket.tenant != sequence.ticket.tenant or 2 * tile.tokens <= each.tile.tokens
            for key, each in self.encodings.items()
        )

    def _end(self, key: TileKey) -> None:
        encoding = self.encodings.pop(key)
        encoding.close()
        self._free_pages.append(encoding.pages)


def _key(sequence: Sequence, tile: Tile) -> TileKey:
    return TileKey(sequence.root, tile.digest, tile.tokens, None if sequence.request.reuse_cache else sequence.id)


def _reads_tiles(sequence: Sequence) -> bool:
    return bool(sequence.layout) and sequence.status is not Status.LOADING and not sequence.ticket.paused
