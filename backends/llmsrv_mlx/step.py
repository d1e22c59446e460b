"""What the layers of one step share, and the two ops that depend on it."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from llmsrv.backend import Batch, Span, cells_of
from llmsrv.graph import Attention, CacheKind, Rotation
from llmsrv_mlx.attention import Attender, Mask
from llmsrv_mlx.attention_plan import as_run, plan_looks, row_order
from llmsrv_mlx.elementwise import Turn
from llmsrv_mlx.pool import Index, Store


class _Look(NamedTuple):
    rows: Index
    cells: Index
    mask: Mask


def _upload(part: Any) -> Any:
    return mx.array(part) if isinstance(part, np.ndarray) else part


def _uploaded_looks(spans: Sequence[Span], window: int | None, causal: bool) -> tuple[list[_Look], mx.array | None]:
    looks = plan_looks(spans, window, causal=causal)
    return [_Look(*map(_upload, look)) for look in looks], _upload(row_order(looks))


class Step:
    def __init__(self, batch: Batch, attender: Attender) -> None:
        self.batch = batch
        self.selected = mx.array([], mx.int32)  # the rows that SelectRows takes
        self._attender = attender
        self._turn = cache(lambda rotation: Turn(rotation, batch.row_positions()))
        self._looks = cache(partial(_uploaded_looks, batch.spans))
        self._written = cache(partial(_written_cells, batch.spans))

    def with_embeddings(self, x: mx.array) -> mx.array:
        """Puts the batch's embeddings in their rows. They may lie beyond f16's range, so the result is then in f32."""
        given = self.batch.embeddings
        if given is None or not len(given):
            return x
        sources = np.arange(x.shape[0], dtype=np.int32)
        sources[list(self.batch.embedding_rows)] = x.shape[0] + np.arange(len(given))
        return mx.concatenate([x.astype(mx.float32), mx.array(given)])[mx.array(sources)]

    def rotate(self, x: mx.array, rotation: Rotation) -> mx.array:
        return self._turn(rotation)(x)

    def remember(self, k: mx.array, v: mx.array, stores: tuple[Store, Store], kind: CacheKind) -> None:
        for store, x in zip(stores, (k, v), strict=True):
            store.put(self._written(kind), store.encode(x))

    def attend(
        self, op: Attention, q: mx.array, stores: tuple[Store, Store], window: int | None, sinks: mx.array | None
    ) -> mx.array:
        looks, order = self._looks(window, op.causal)
        heads, results = q.reshape(q.shape[0], op.heads, -1), []
        for look in looks:
            keys, values = (store.decode(store.take(look.cells), q.dtype) for store in stores)
            queries = heads[look.rows]
            if keys.ndim == 4:  # [cells, streams, heads, size], and one query for each stream
                queries, keys, values = queries[:, :, None], keys.transpose(1, 2, 0, 3), values.transpose(1, 2, 0, 3)
            else:
                queries, keys, values = (each[None].transpose(0, 2, 1, 3) for each in (queries, keys, values))
            seen = self._attender(op, queries, keys, values, look.mask, sinks)
            results.append(seen.transpose(0, 2, 1, 3).reshape(-1, q.shape[1]))
        result = mx.concatenate(results)
        return result if order is None else result[order]


def _written_cells(spans: Sequence[Span], kind: CacheKind) -> Index:
    cells = np.concatenate([cells_of(span.table(kind), span.position, span.position + span.length) for span in spans])
    written: Index = _upload(as_run(cells))
    return written
