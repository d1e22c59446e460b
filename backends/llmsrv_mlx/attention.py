"""Computes one call of attention, on [streams, heads, rows, size] arrays, with scores that may pass f16's range."""

import math

import mlx.core as mx

from llmsrv.graph import Attention
from llmsrv_mlx.device import is_metal
from llmsrv_mlx.elementwise import F16_MAX, capped
from llmsrv_mlx.narrowing import scaled_product

Mask = mx.array | str | None

# The shapes for which MLX takes a fused Metal kernel, by metal/scaled_dot_product_attention.cpp in MLX 0.32.
_MOST_DECODE_ROWS, _MOST_DECODE_QUERIES = 8, 32
_DECODE_HEADS, _PREFILL_HEADS = (64, 96, 128, 256), (64, 80, 128)

_MOST_SCORES = 1 << 26  # held at once, at 6 bytes each


class Attender:
    """Chooses between MLX's fused attention and an unfused form that cannot overflow.

    MLX's fused kernels keep scores in f32. Its fallback keeps them in the queries' type, and neither has a cap.

    Over a long context, the fused decode kernel rounds sums of values to their type before it divides them. No bound
    rules out that those overflow, and they rarely can, so the kernel is used until they do.
    """

    def __init__(self) -> None:
        self.has_fused_in_f16 = False
        self._may_fuse = is_metal()

    def stop_fusing(self) -> None:
        self._may_fuse = self.has_fused_in_f16 = False

    def __call__(
        self, op: Attention, q: mx.array, k: mx.array, v: mx.array, mask: Mask, sinks: mx.array | None
    ) -> mx.array:
        is_half = q.dtype == mx.float16
        is_unusual = op.cap or op.position_bias or op.cache.value_size != op.cache.key_size
        if is_unusual or (is_half and not (self._may_fuse and _has_fused_kernel(q, k))):
            return _in_pieces(op, q, k, v, mask, sinks)
        self.has_fused_in_f16 |= is_half
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=op.scale, mask=mask, sinks=sinks)


def _has_fused_kernel(q: mx.array, k: mx.array) -> bool:
    _, heads, rows, size = q.shape
    if rows > _MOST_DECODE_ROWS:
        return size in _PREFILL_HEADS
    return size in _DECODE_HEADS and rows * heads // k.shape[1] <= _MOST_DECODE_QUERIES


def _in_pieces(op: Attention, q: mx.array, k: mx.array, v: mx.array, mask: Mask, sinks: mx.array | None) -> mx.array:
    (streams, heads, rows, _), cells = q.shape, k.shape[2]
    if isinstance(mask, str):
        mask = mx.arange(cells - rows, cells)[:, None] >= mx.arange(cells)
    at_once = max(1, _MOST_SCORES // (streams * heads * cells))
    if rows <= at_once:
        return _unfused(op, q, k, v, mask, sinks)
    pieces = [slice(first, first + at_once) for first in range(0, rows, at_once)]
    results = [_unfused(op, q[:, :, own], k, v, None if mask is None else mask[..., own, :], sinks) for own in pieces]
    return mx.concatenate(results, axis=2)


def _unfused(
    op: Attention, q: mx.array, k: mx.array, v: mx.array, mask: mx.array | None, sinks: mx.array | None
) -> mx.array:
    (streams, heads, rows, size), (_, kv_heads, cells, _) = q.shape, k.shape
    grouped, keys = q.reshape(streams, kv_heads, -1, size), k.swapaxes(2, 3)
    if q.dtype == mx.float32:
        scores = grouped @ keys
    else:
        scores = scaled_product(lambda narrow: narrow @ keys, grouped, F16_MAX * math.sqrt(size))
    scores = capped(scores * op.scale, op.cap).reshape(streams, heads, rows, cells)
    if mask is not None:
        scores = mx.where(mask, scores, -mx.inf) if mask.dtype == mx.bool_ else scores + mask
    if sinks is not None:
        scores = mx.concatenate([scores, mx.broadcast_to(sinks[:, None, None], (streams, heads, rows, 1))], axis=3)
    weights = mx.softmax(scores, axis=3)[..., :cells].astype(v.dtype)
    return (weights.reshape(streams, kv_heads, -1, cells) @ v).reshape(streams, heads, rows, -1)
