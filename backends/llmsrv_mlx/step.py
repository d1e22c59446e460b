"""What the layers of one step share, and the two ops that depend on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from llmsrv.graph import Attention, Batch, Rotation, Span, cells_of
from llmsrv_mlx.elementwise import Turn
from llmsrv_mlx.looks import as_run, plan_looks, row_order
from llmsrv_mlx.pool import Index, Store


class _Look(NamedTuple):
    rows: Index
    cells: Index
    mask: mx.array | str | None


def _upload(part: Any) -> Any:
    return mx.array(part) if isinstance(part, np.ndarray) else part


def _uploaded_looks(spans: Sequence[Span], window: int | None) -> tuple[list[_Look], mx.array | None]:
    looks = plan_looks(spans, window)
    return [_Look(*map(_upload, look)) for look in looks], _upload(row_order(looks))


class Step:
    def __init__(self, batch: Batch) -> None:
        self.tokens = mx.array(np.asarray(batch.tokens, np.uint32))
        self._spans = spans = batch.spans
        self._positions = np.concatenate([np.arange(span.position, span.position + span.length) for span in spans])
        written = np.concatenate([cells_of(span.pages, span.position, span.position + span.length) for span in spans])
        self._written: Index = _upload(as_run(written))
        self._turns: dict[Rotation, Turn] = {}
        self._looks: dict[int | None, tuple[list[_Look], mx.array | None]] = {}

    def rotate(self, x: mx.array, rotation: Rotation) -> mx.array:
        if rotation not in self._turns:
            self._turns[rotation] = Turn(rotation, self._positions)
        return self._turns[rotation](x)

    def attend(
        self, op: Attention, q: mx.array, k: mx.array, v: mx.array, stores: tuple[Store, Store], window: int | None
    ) -> mx.array:
        for store, x in zip(stores, (k, v), strict=True):
            store.put(self._written, store.encode(x))
        if window not in self._looks:
            self._looks[window] = _uploaded_looks(self._spans, window)
        looks, order = self._looks[window]
        heads, results = q.reshape(q.shape[0], op.heads, -1), []
        for look in looks:
            keys, values = (store.decode(store.take(look.cells), q.dtype) for store in stores)
            queries = heads[look.rows]
            if keys.ndim == 4:  # [cells, streams, heads, size], and one query for each stream
                queries, keys, values = queries[:, :, None], keys.transpose(1, 2, 0, 3), values.transpose(1, 2, 0, 3)
            else:
                queries, keys, values = (each[None].transpose(0, 2, 1, 3) for each in (queries, keys, values))
            seen = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=op.scale, mask=look.mask)
            results.append(seen.transpose(0, 2, 1, 3).reshape(-1, q.shape[1]))
        result = mx.concatenate(results)
        return result if order is None else result[order]
