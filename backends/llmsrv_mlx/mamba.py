"""A convolution on its own, and Mamba-2's scan. Both are in f32, and take many tokens in each MLX op."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import mlx.core as mx

from llmsrv.backend import Span
from llmsrv.graph import CausalConv, Floats, MambaScan
from llmsrv_mlx.recurrence import Kept, StatePool, stops_of

Upload = Callable[[Floats], mx.array]

_CHUNK_TOKENS = 64  # the work within a chunk grows with its square


class Convolution:
    def __init__(self, op: CausalConv, pool: StatePool, upload: Upload) -> None:
        self._op, self._pool = op, pool
        self._taps = [upload(row) for row in op.weight.to_floats().reshape(op.taps, -1)]
        self._bias = upload(op.bias.to_floats()) if op.bias else None

    def __call__(self, x: mx.array, spans: Sequence[Span]) -> mx.array:
        sums = self._pool.advance(self._op.cache, spans, [x], self._scan)
        return sums if self._bias is None else sums + self._bias

    def _scan(self, spans: list[Span], stored: mx.array, kept: Kept, parts: list[mx.array]) -> mx.array:
        (count, length, channels), held = parts[0].shape, self._op.taps - 1
        inputs = mx.concatenate([stored.reshape(count, held, channels), parts[0]], axis=1)
        for index, span in enumerate(spans):
            kept.update({cell: inputs[index, after : after + held].flatten() for after, cell in stops_of(span)})
        return mx.stack([inputs[:, tap : tap + length] * factors for tap, factors in enumerate(self._taps)]).sum(axis=0)


class Mamba:
    def __init__(self, op: MambaScan, pool: StatePool, upload: Upload) -> None:
        self._op, self._pool = op, pool
        by_head = (op.heads.groups, -1, 1, 1)
        self._rates, self._skip = (upload(each.to_floats().reshape(by_head)) for each in (op.rates, op.skip))
        self._bias = upload(op.step_bias.to_floats())

    def __call__(self, x: mx.array, steps: mx.array, spans: Sequence[Span]) -> mx.array:
        steps = mx.logaddexp(0, steps.astype(mx.float32) + self._bias)
        return self._pool.advance(self._op.cache, spans, [x, steps], self._scan)

    def _scan(self, spans: list[Span], stored: mx.array, kept: Kept, parts: list[mx.array]) -> mx.array:
        """Works on arrays of [spans, groups, heads of a group or 1, tokens, size], in chunks that end at each save."""
        heads, (count, length, _) = self._op.heads, parts[0].shape

        def by_head(values: mx.array, size: int) -> mx.array:
            return values.reshape(count, length, heads.groups, -1, size).transpose(0, 2, 3, 1, 4)

        x, b, c = mx.split(parts[0], [heads.width, (heads.width + heads.channels) // 2], axis=2)
        x, steps = by_head(x, heads.size), by_head(parts[1], 1)
        inputs = x * steps, self._rates * steps, by_head(b, heads.state_size), by_head(c, heads.state_size)
        memory, outputs = stored.reshape(count, heads.groups, -1, heads.size, heads.state_size), []
        stops = {after for span in spans for after, _ in stops_of(span)}
        for first, stop in pairwise(sorted(stops.union(range(0, length, _CHUNK_TOKENS)))):
            advance = _one_token if stop - first == 1 else _chunk
            memory, output = advance(memory, *(each[..., first:stop, :] for each in inputs))
            outputs.append(output)
            for index, span in enumerate(spans):
                kept.update({cell: memory[index].flatten() for after, cell in stops_of(span) if after == stop})
        return (mx.concatenate(outputs, axis=3) + self._skip * x).transpose(0, 3, 1, 2, 4)


@mx.compile
def _one_token(memory: mx.array, x: mx.array, logs: mx.array, b: mx.array, c: mx.array) -> tuple[mx.array, mx.array]:
    memory = memory * mx.exp(logs) + x.swapaxes(3, 4) * b
    return memory, c @ memory.swapaxes(3, 4)


def _chunk(memory: mx.array, x: mx.array, logs: mx.array, b: mx.array, c: mx.array) -> tuple[mx.array, mx.array]:
    """Scans several tokens as attention does, by matmuls. `logs` has the logarithm of each token's decay."""
    length = x.shape[3]
    # What is left of token s at token t. Each has a sum of its own, as a difference of two sums would lose digits.
    left = mx.tril(mx.exp(mx.cumsum(mx.tril(mx.repeat(logs, length, axis=4), -1), axis=3)))
    left_of_memory = mx.exp(mx.cumsum(logs, axis=3))
    output = (left * (c @ b.swapaxes(3, 4))) @ x + left_of_memory * (c @ memory.swapaxes(3, 4))
    return memory * left_of_memory[..., -1:, :] + (x.swapaxes(3, 4) * left[..., -1:, :]) @ b, output
