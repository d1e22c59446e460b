"""Writes sizes, counts and ranges of layers for messages."""


def size_text(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.{0 if size >= 10 << 20 else 1}f} MiB"


def layers_text(layers: range) -> str:
    return f"layer {layers.start}" if len(layers) == 1 else f"layers {layers.start} to {layers.stop - 1}"


def counted(count: int, noun: str) -> str:
    """Gives "1 slot" or "2 slots"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
