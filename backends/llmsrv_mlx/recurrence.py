"""Recurrent states, and the gated delta net that updates them. It is a few MLX ops for each token, in f32."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import mlx.core as mx
import numpy as np

from llmsrv.backend import Move, Span
from llmsrv.graph import Bytes, Ints, StateCache
from llmsrv.graph.passes import GatedDeltaNet, Lowered

Kept = dict[int, mx.array]  # the states to write, by cell
# Takes spans of one length, their states as [spans, floats], where to keep new ones, and inputs as [spans, tokens, n].
Scan = Callable[[list[Span], mx.array, Kept, list[mx.array]], mx.array]


def stops_of(span: Span) -> list[tuple[int, int]]:
    """Lists after how many of a span's tokens its state is written, and to which cell."""
    return [*span.saves, (span.length, span.state)]


class StatePool:
    """Holds a plane of [states, floats] for each recurrent instruction, in the neutral layout. They grow with use."""

    def __init__(self, lowered: Lowered, most: int) -> None:
        self._plane_of = {cache: index for index, cache in enumerate(lowered.recurrent)}
        self._sizes = [
            cache.floats + (op.conv.cache.floats if isinstance(op, GatedDeltaNet) else 0)
            for cache, op in lowered.recurrent.items()
        ]
        self._most = most
        self.clear()

    def clear(self) -> None:
        self.planes: list[mx.array] = []
        self._count = 0

    def reserve(self, count: int) -> None:
        if count <= self._count:
            return
        kept, self._count = self._count, min(self._most, max(count, 2 * self._count))
        for layer, size in enumerate(self._sizes):  # one at a time, so that the pool is never there twice
            more = mx.zeros((self._count - kept, size))
            self.planes[layer : layer + 1] = [mx.concatenate([self.planes[layer], more]) if kept else more]
            mx.eval(self.planes[layer])

    def advance(self, cache: StateCache, spans: Sequence[Span], inputs: Sequence[mx.array], scan: Scan) -> mx.array:
        """Scans the spans of each length together, writes their states, and gives the results in the batch's order."""
        plane, alike = self.planes[self._plane_of[cache]], dict[int, list[tuple[int, Span]]]()
        for first, span in zip(accumulate((span.length for span in spans), initial=0), spans, strict=False):
            alike.setdefault(span.length, []).append((first, span))
        results, rows, kept = [], [], Kept()
        for length, group in alike.items():
            own, members = np.add.outer([first for first, _ in group], np.arange(length)), [span for _, span in group]
            stored = plane[mx.array([span.state for span in members])]
            stored = mx.where(mx.array([[span.position > 0] for span in members]), stored, 0)
            parts = [each.astype(mx.float32)[mx.array(own)] for each in inputs]
            results.append(scan(members, stored, kept, parts).reshape(own.size, -1))
            rows.append(own.ravel())
        plane[mx.array(list(kept))] = mx.stack(list(kept.values()))
        return mx.concatenate(results)[mx.array(np.argsort(np.concatenate(rows)))]

    def move(self, moves: Sequence[Move]) -> None:
        for source, target in ((move.source + at, move.target + at) for move in moves for at in range(move.length)):
            # Read first and wait, or each write would copy its whole plane.
            copies = [plane[mx.array([source])] for plane in self.planes]
            mx.eval(copies)
            mx.synchronize()
            self._put(mx.array([target]), copies)

    def export_cells(self, cells: Ints) -> Bytes:
        if not self._sizes or not len(cells):
            return np.empty((len(cells), 4 * sum(self._sizes)), np.uint8)
        self.reserve(int(cells.max()) + 1)
        return np.array(mx.concatenate([plane[mx.array(cells)] for plane in self.planes], axis=1)).view(np.uint8)

    def import_cells(self, cells: Ints, data: Bytes) -> None:
        if self._sizes and len(cells):
            self.reserve(int(cells.max()) + 1)
            mx.synchronize()
            floats = np.ascontiguousarray(data).view(np.float32)
            self._put(
                mx.array(cells),
                [mx.array(part) for part in np.split(floats, list(accumulate(self._sizes[:-1])), axis=1)],
            )

    def _put(self, cells: mx.array, parts: Sequence[mx.array]) -> None:
        for plane, part in zip(self.planes, parts, strict=True):
            plane[cells] = part
        mx.eval(self.planes)


@mx.compile
def _take_in(
    memory: mx.array, q: mx.array, k: mx.array, v: mx.array, decay: mx.array, share: mx.array
) -> tuple[mx.array, mx.array]:
    """Applies the delta rule for one token of each span. `memory` is [spans, heads, key size, value size]."""
    memory = memory * decay[..., None, None]
    delta = (v - (memory * k[..., None]).sum(axis=2)) * share[..., None]
    memory = memory + k[..., None] * delta[:, :, None]
    return memory, (memory * q[..., None]).sum(axis=2)


class DeltaNet:
    def __init__(self, net: GatedDeltaNet, pool: StatePool) -> None:
        conv, op, shape = net.conv, net.scan, net.scan.heads
        self._shape, self._pool, self._cache, self._epsilon = shape, pool, op.cache, op.epsilon
        self._taps = mx.array(conv.weight.to_floats().reshape(conv.taps, -1))
        self._rates, self._bias = mx.array(op.rates.to_floats()), mx.array(op.alpha_bias.to_floats())
        heads = np.arange(shape.value_heads)
        self._key_heads = mx.array(
            heads % shape.key_heads if op.tiled else heads * shape.key_heads // shape.value_heads
        )

    def __call__(self, x: mx.array, alpha: mx.array, beta: mx.array, spans: Sequence[Span]) -> mx.array:
        decays = mx.exp(self._rates * mx.logaddexp(0, alpha.astype(mx.float32) + self._bias))
        return self._pool.advance(self._cache, spans, (x, decays, mx.sigmoid(beta.astype(mx.float32))), self._scan)

    def _scan(self, spans: list[Span], stored: mx.array, kept: Kept, parts: list[mx.array]) -> mx.array:
        x, decays, shares = parts
        shape, (count, length, _), held = self._shape, x.shape, self._taps.shape[0] - 1
        recent, memory = mx.split(stored, [held * shape.channels], axis=1)
        memory = memory.reshape(count, shape.value_heads, shape.key_size, shape.value_size)
        inputs = mx.concatenate([recent.reshape(count, held, shape.channels), x], axis=1)
        mixed = mx.stack([inputs[:, tap : tap + length] * self._taps[tap] for tap in range(held + 1)]).sum(axis=0)
        directions, v = mx.split(mixed * mx.sigmoid(mixed), [2 * shape.key_heads * shape.key_size], axis=2)
        directions = directions.reshape(count, length, 2, shape.key_heads, -1)
        directions = directions * mx.rsqrt(directions.square().sum(axis=4, keepdims=True) + self._epsilon)
        directions, v = directions[:, :, :, self._key_heads], v.reshape(count, length, shape.value_heads, -1)
        outputs = []
        for at in range(length):
            memory, output = _take_in(
                memory, directions[:, at, 0], directions[:, at, 1], v[:, at], decays[:, at], shares[:, at]
            )
            outputs.append(output)
            for index, span in enumerate(spans):
                for cell in (cell for after, cell in stops_of(span) if after == at + 1):
                    kept[cell] = mx.concatenate(
                        [inputs[index, at + 1 : at + 1 + held].flatten(), memory[index].flatten()]
                    )
        return mx.stack(outputs, axis=1) / math.sqrt(shape.key_size)
