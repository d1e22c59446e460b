"""Sizes, ranges of layers and weight types, as messages give them."""

from collections import Counter
from collections.abc import Iterable

from llmsrv.graph.weights import Weight


def size_text(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.{0 if size >= 10 << 20 else 1}f} MiB"


def layers_text(layers: range) -> str:
    return f"layer {layers.start}" if len(layers) == 1 else f"layers {layers.start} to {layers.stop - 1}"


def types_text(weights: Iterable[Weight]) -> str:
    """By their share of the bytes. Under 1% is left out, such as the norms of any model."""
    sizes = Counter[str]()
    for weight in weights:
        sizes[weight.type] += weight.nbytes
    shares = {kind: share for kind, size in sizes.most_common() if (share := size / sizes.total()) >= 0.01}
    return ", ".join(f"{share:.0%} {kind}" if len(shares) > 1 else kind for kind, share in shares.items())
