"""The NumPy backend's sparse attention."""

from collections.abc import Iterator

import numpy as np

from llmsrv.backend.batch import Batch, cells_of
from llmsrv.backend.reference.caches import KeysAndValues, RecurrentStates
from llmsrv.backend.reference.functions import rotate, softmax
from llmsrv.graph import DelayedRope, SparseAttention, TopBlocks
from llmsrv.graph.weights import Floats, Ints


def delayed_rope(op: DelayedRope, states: RecurrentStates, x: Floats, batch: Batch) -> Floats:
    positions = np.broadcast_to(batch.rope_positions().reshape(len(x), -1), (len(x), 3))

    def advance(state: Floats, row: int) -> Floats:
        held = np.concatenate([state, positions[row].astype(np.float32)])
        state[:] = held[3:]
        return held[:3]

    return rotate(x, states.scan(batch, advance).astype(np.int32), op.rotation)


def top_blocks(op: TopBlocks, cache: KeysAndValues, q: Floats, batch: Batch) -> Floats:
    out = np.full((len(q), op.count), -1, np.float32)
    for row, cells in enumerate(_histories(batch)):
        if len(cells) >= op.block:
            keys = cache.read(cells[op.block - 1 :: op.block])[0][:, 0]
            scores = np.maximum(np.einsum("hd,bd->hb", q[row].reshape(op.heads, -1), keys), 0).sum(axis=0)
            best = np.argsort(-scores, kind="stable")[: op.count]
            out[row, : len(best)] = np.sort(best)
    return out


def attend_sparsely(op: SparseAttention, cache: KeysAndValues, q: Floats, blocks: Floats, batch: Batch) -> Floats:
    results, group = [], op.heads // op.cache.kv_heads
    for row, cells in enumerate(_histories(batch)):
        numbers = np.arange(len(cells)) // op.block
        seen = cells[np.isin(numbers, blocks[row]) | (numbers == len(cells) // op.block)]
        keys, values = (each.repeat(group, axis=1) for each in cache.read(seen))
        weights = softmax(np.einsum("hd,thd->ht", q[row].reshape(op.heads, -1), keys) * np.float32(op.scale))
        results.append(np.einsum("ht,thd->hd", weights, values))
    return np.array(results, np.float32).reshape(len(q), -1)


def _histories(batch: Batch) -> Iterator[Ints]:
    """Yields for each row the cells of its sequence, up to its own."""
    for span in batch.spans:
        cells = cells_of(span.pages, 0, span.position + span.length)
        yield from (cells[: position + 1] for position in range(span.position, len(cells)))
