"""The NumPy backend: the slow, obvious definition of each op, and the oracle for every other backend."""

from typing import assert_never

import gguf
import numpy as np
from numpy.typing import NDArray

from llmsrv.graph.backend import Device, FinishedStep, KvType, RunnerOptions
from llmsrv.graph.batch import PAGE_TOKENS, Batch, Move, Scores, StepResult, Want, cells_of
from llmsrv.graph.host import host_memory
from llmsrv.graph.ops import (
    INPUT,
    Act,
    Add,
    Attention,
    AttentionCache,
    Block,
    Graph,
    Linear,
    Norm,
    Rope,
    Rotation,
    Rows,
)
from llmsrv.graph.weights import Bytes, Floats, Ints

_F16_MAX = 65504.0


class ReferenceBackend:
    priority = None
    problem = None
    unused_hardware = False

    def devices(self) -> list[Device]:
        return [Device("CPU", "NumPy in float32; slow, for checking other backends", *host_memory())]

    def weight_bytes(self, graph: Graph) -> int:
        return sum(4 * weight.rows * weight.columns for weight in graph.weights())

    def compile(self, graph: Graph, options: RunnerOptions) -> "ReferenceRunner":
        return ReferenceRunner(graph, options)


class _Store:
    """One layer's keys or values, kept in the neutral layout."""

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


class _LayerKv:
    def __init__(self, cache: AttentionCache, options: RunnerOptions) -> None:
        self.cache = cache
        self.keys = _Store(cache, options.kv_format.keys, options.pages * PAGE_TOKENS)
        self.values = _Store(cache, options.kv_format.values, options.pages * PAGE_TOKENS)

    def move(self, move: Move) -> None:
        for offset in range(move.length):
            source, target = (np.array([cell + offset], np.int32) for cell in (move.source, move.target))
            self.values.encoded[target] = self.values.encoded[source]
            if move.position_delta and self.cache.rotation:
                keys = self.keys.read(source).reshape(1, -1)
                self.keys.write(target, _rotate(keys, np.array([move.position_delta]), self.cache.rotation))
            else:
                self.keys.encoded[target] = self.keys.encoded[source]

    def attend(self, op: Attention, q: Floats, k: Floats, v: Floats, batch: Batch) -> Floats:
        results, row = [], 0
        group = op.heads // self.cache.kv_heads
        for span in batch.spans:
            rows, end = slice(row, row + span.length), span.position + span.length
            cells = cells_of(span.pages, 0, end)
            self.keys.write(cells[span.position :], k[rows])
            self.values.write(cells[span.position :], v[rows])
            keys, values = (store.read(cells).repeat(group, axis=1) for store in (self.keys, self.values))
            for position, query in enumerate(q[rows].reshape(span.length, op.heads, -1), span.position):
                seen = slice(max(0, position + 1 - (self.cache.window or end)), position + 1)
                scores = np.einsum("hd,thd->ht", query, keys[seen]) * np.float32(op.scale)
                weights = np.exp(scores - scores.max(axis=1, keepdims=True))
                results.append(np.einsum("ht,thd->hd", weights / weights.sum(axis=1, keepdims=True), values[seen]))
            row += span.length
        return np.array(results, np.float32).reshape(len(q), -1)


class ReferenceRunner:
    description = "NumPy reference (slow)"
    numerics = "reference/1"

    def __init__(self, graph: Graph, options: RunnerOptions) -> None:
        self._graph = graph
        self._floats = {weight: weight.to_floats() for weight in graph.weights()}
        self._kv = [_LayerKv(layer.cache, options) if layer.cache else None for layer in graph.layers]
        self._stores = [store for kv in self._kv if kv for store in (kv.keys, kv.values)]

    def start(self, batch: Batch) -> FinishedStep:
        for kv in filter(None, self._kv):
            for move in batch.moves:
                kv.move(move)
        if not batch.spans:
            return FinishedStep(StepResult())
        x = self._run(self._graph.embed, batch.hidden, batch)
        for layer, layer_kv in zip(self._graph.layers, self._kv, strict=True):
            x = self._run(layer.ops, x, batch, layer_kv)
        if not self._graph.head:
            return FinishedStep(StepResult(hidden=x))
        head = self._graph.head
        logits = self._run(head, x[[want.row for want in batch.wants]], batch)
        scores = [score_row(row, want) for row, want in zip(logits, batch.wants, strict=True)]
        states = self._run(head[:-1], x[list(batch.state_rows)], batch) if batch.state_rows else None
        return FinishedStep(StepResult(scores, states=states))

    def export_kv(self, cells: Ints) -> Bytes:
        return np.concatenate([store.encoded[cells] for store in self._stores], axis=1)

    def import_kv(self, cells: Ints, data: Bytes) -> None:
        ends = np.cumsum([store.encoded.shape[1] for store in self._stores])
        for store, part in zip(self._stores, np.split(data, ends[:-1], axis=1), strict=True):
            store.encoded[cells] = part

    def release_pages(self, first: int) -> None:
        """NumPy cannot give back part of an array."""

    def _run(self, block: Block, x: Floats | None, batch: Batch, kv: _LayerKv | None = None) -> Floats:
        values: dict[str, Floats] = {} if x is None else {INPUT: x}
        for op in block:
            match op:
                case Rows():
                    out = self._floats[op.table][list(batch.tokens)]
                case Norm():
                    mean_square = np.square(values[op.x]).mean(axis=1, keepdims=True)
                    out = values[op.x] / np.sqrt(mean_square + np.float32(op.epsilon)) * self._floats[op.weight]
                case Linear():
                    out = values[op.x] @ self._floats[op.weight].T
                    if op.bias:
                        out += self._floats[op.bias]
                case Rope():
                    positions = np.concatenate([span.position + np.arange(span.length) for span in batch.spans])
                    out = _rotate(values[op.x], positions, op.rotation)
                case Attention():
                    assert kv, "attention needs a layer with a cache"
                    out = kv.attend(op, values[op.q], values[op.k], values[op.v], batch)
                case Act():
                    gate = values[op.gate]
                    out = gate * (1 + np.tanh(gate / 2)) / 2 * values[op.up]  # SiLU, in a form that cannot overflow
                case Add():
                    out = values[op.a] + values[op.b]
                case _:
                    assert_never(op)
            values[op.out] = out
        return values[block[-1].out if block else INPUT]


def _rotate(x: Floats, positions: NDArray[np.integer], rotation: Rotation) -> Floats:
    half = len(rotation.frequencies)
    angles = np.outer(positions, rotation.frequencies)[:, None]
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second, rest = np.split(x.reshape(len(x), -1, rotation.head_size), [half, 2 * half], axis=2)
    turned: Floats = np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)
    return turned.reshape(x.shape)


def score_row(logits: Floats, want: Want) -> Scores:
    def best(values: Floats, count: int) -> tuple[list[int], list[float]]:
        ids = np.argsort(-values, kind="stable")[:count]
        ids = ids[values[ids] > -np.inf]
        return ids.tolist(), values[ids].tolist()

    masked = clean = np.where(np.isnan(logits), np.float32(-np.inf), logits)
    if want.allowed is not None:
        admitted = np.unpackbits(want.allowed.view(np.uint8), bitorder="little")[: len(logits)]
        masked = np.where(admitted, clean, np.float32(-np.inf))
    total = 0.0 if want.report is None else float(np.logaddexp.reduce(clean.astype(np.float64)))
    return Scores(*best(masked, want.top_k), None if want.top_k else masked, *best(clean, want.report or 0), total)
