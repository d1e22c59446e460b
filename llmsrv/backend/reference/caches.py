"""The NumPy backend's caches, each with the op that uses it. They are kept in the neutral layout."""

import gguf
import numpy as np

from llmsrv.backend.batch import Batch, Move, cells_of
from llmsrv.backend.protocols import RunnerOptions
from llmsrv.backend.reference.functions import activate, capped, rotate, sigmoid, softmax
from llmsrv.graph import KvType
from llmsrv.graph.ops import Attention, AttentionCache, CacheKind, GatedDelta, RecurrentCache
from llmsrv.graph.weights import Floats, Ints

_F16_MAX = 65504.0


class _Store:
    """One layer's keys or values."""

    def __init__(self, cache: AttentionCache, kind: KvType, cells: int) -> None:
        self._type = gguf.GGMLQuantizationType[kind.upper()]
        self._heads = (cache.kv_heads, cache.head_size)
        shape = gguf.quant_shape_to_byte_shape((cells, cache.kv_heads * cache.head_size), self._type)
        self.encoded = np.zeros(shape, np.uint8)

    def write(self, cells: Ints, values: Floats) -> None:
        flat = np.clip(values.reshape(len(cells), -1), -_F16_MAX, _F16_MAX)
        self.encoded[cells] = gguf.quantize(flat, self._type).view(np.uint8)

    def read(self, cells: Ints) -> Floats:
        return np.asarray(gguf.dequantize(self.encoded[cells], self._type), np.float32).reshape(-1, *self._heads)


class KeysAndValues:
    def __init__(self, cache: AttentionCache, options: RunnerOptions) -> None:
        self.kind = cache.kind
        self._cache = cache
        self._keys = _Store(cache, options.kv_format.keys, options.cells(cache.kind))
        self._values = _Store(cache, options.kv_format.values, options.cells(cache.kind))
        self.planes = [self._keys.encoded, self._values.encoded]

    def move(self, move: Move) -> None:
        for offset in range(move.length):
            source, target = (np.array([cell + offset], np.int32) for cell in (move.source, move.target))
            self._values.encoded[target] = self._values.encoded[source]
            if move.position_delta and self._cache.rotation:
                keys = self._keys.read(source).reshape(1, -1)
                self._keys.write(target, rotate(keys, np.array([move.position_delta]), self._cache.rotation))
            else:
                self._keys.encoded[target] = self._keys.encoded[source]

    def write(self, k: Floats, v: Floats, batch: Batch) -> None:
        cells = [cells_of(span.table(self.kind), span.position, span.position + span.length) for span in batch.spans]
        self._keys.write(np.concatenate(cells), k)
        self._values.write(np.concatenate(cells), v)

    def attend(self, op: Attention, q: Floats, batch: Batch) -> Floats:
        results, queries = [], iter(q.reshape(len(q), op.heads, -1))
        group = op.heads // self._cache.kv_heads
        sinks = op.sinks.to_floats()[:, None] if op.sinks else np.empty((op.heads, 0), np.float32)
        for span in batch.spans:
            end = span.position + span.length
            cells = cells_of(span.table(self.kind), 0, end)
            with np.errstate(invalid="ignore"):  # what lies before a window may be anything
                keys, values = (store.read(cells).repeat(group, axis=1) for store in (self._keys, self._values))
            for position in range(span.position, end):
                seen = slice(max(0, position + 1 - (self._cache.window or end)), position + 1 if op.causal else end)
                scores = capped(np.einsum("hd,thd->ht", next(queries), keys[seen]) * np.float32(op.scale), op.cap)
                weights = softmax(np.concatenate([scores, sinks], axis=1))[:, : scores.shape[1]]
                results.append(np.einsum("ht,thd->hd", weights, values[seen]))
        return np.array(results, np.float32).reshape(len(q), -1)


class RecurrentStates:
    kind = CacheKind.STATE

    def __init__(self, cache: RecurrentCache, options: RunnerOptions) -> None:
        self._cache = cache
        self._states = np.zeros((options.states, cache.floats), np.float32)
        self.planes = [self._states.view(np.uint8)]

    def move(self, move: Move) -> None:
        for offset in range(move.length):
            self._states[move.target + offset] = self._states[move.source + offset]

    def scan(self, op: GatedDelta, x: Floats, forget: Floats, learn: Floats, batch: Batch) -> Floats:
        decays = np.exp(op.rates.to_floats() * np.logaddexp(0, forget + op.forget_bias.to_floats()))
        results, rows = [], zip(x, decays, sigmoid(learn), strict=True)
        for span in batch.spans:
            if span.position == 0:
                self._states[span.state] = 0
            for count in range(1, span.length + 1):
                results.append(self._take_in(op, self._states[span.state], *next(rows)))
                self._states[[cell for after, cell in span.saves if after == count]] = self._states[span.state]
        return np.array(results, np.float32).reshape(len(x), -1)

    def _take_in(self, op: GatedDelta, state: Floats, x: Floats, decay: Floats, share: Floats) -> Floats:
        cache = self._cache
        recent, memory = np.split(state, [(cache.taps - 1) * cache.channels])
        memory = memory.reshape(cache.value_heads, cache.key_size, cache.value_size)
        inputs = np.concatenate([recent, x])
        recent[:] = inputs[cache.channels :]
        mixed = activate("silu", (inputs * op.taps.to_floats()).reshape(cache.taps, -1).sum(axis=0))
        directions, v = np.split(mixed, [2 * cache.key_heads * cache.key_size])
        directions = directions.reshape(2, cache.key_heads, -1)
        directions = directions / np.sqrt(np.square(directions).sum(axis=2, keepdims=True) + np.float32(op.epsilon))
        heads = np.arange(cache.value_heads)
        q, k = directions[:, heads % cache.key_heads if op.tiled else heads * cache.key_heads // cache.value_heads]
        memory *= decay[:, None, None]
        surprise = v.reshape(cache.value_heads, -1) - np.einsum("hkv,hk->hv", memory, k)
        memory += k[:, :, None] * (surprise * share[:, None])[:, None]
        result: Floats = np.einsum("hkv,hk->hv", memory, q) * np.float32(cache.key_size**-0.5)
        return result
