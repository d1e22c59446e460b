"""What ops remember between steps. An op names its cache in a field called `cache`."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

LATENT_MULTIPLE = 16  # of the sizes in a latent cache, so that kernels find a value at the start of a vector

# The metadata of a field that changes nothing for text. The fingerprint leaves it out, and `image_digest` has it.
FOR_IMAGES = {"for_images": True}
# The metadata of a field that the fingerprint leaves out at its default, so that adding it spoils no stored KV.
OPTIONAL = {"optional": True}


class CacheKind(IntEnum):
    """Names the pools. A cell of the first two holds one token, and a cell of the last a whole recurrent state."""

    FULL = 0
    WINDOW = 1
    STATE = 2


@dataclass(frozen=True, eq=False)
class Rotation:
    """Rotates dimensions i and i + len(frequencies) of each head by position * frequencies[i]; the rest stay."""

    frequencies: NDArray[np.float64]
    head_size: int
    # For each frequency, the position that it goes by: 0 is the row's own, 1 its y and 2 its x. Empty is all 0.
    axes: tuple[int, ...] = field(default=(), metadata=FOR_IMAGES)

    def __post_init__(self) -> None:
        if len(self.axes) not in (0, len(self.frequencies)) or not set(self.axes) <= {0, 1, 2}:
            raise ValueError("a rotation needs an axis of 0, 1 or 2 for each frequency, or no axes")

    def angles(self, positions: NDArray[np.integer]) -> NDArray[np.float64]:
        """Gives [rows, frequencies] from positions of [rows, 3], or of [rows] if they are alike on all axes."""
        if positions.ndim == 1:
            return np.outer(positions, self.frequencies)
        return positions[:, list(self.axes or [0])] * self.frequencies


@dataclass(frozen=True)
class AttentionCache:
    """Holds the keys and values of each token. One op writes it, and later ones may read it too."""

    name: str  # unique in its graph
    kv_heads: int
    key_size: int
    value_size: int
    rotation: Rotation | None  # the rope that cached keys go through when their position changes
    window: int | None = None  # a token sees this many positions, itself included; None is all
    # Only keys are stored, and a value is the last `value_size` dimensions of its key.
    is_latent: bool = field(default=False, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        is_aligned = self.key_size % LATENT_MULTIPLE == self.value_size % LATENT_MULTIPLE == 0
        if self.is_latent and not (is_aligned and self.kv_heads == 1 and self.value_size <= self.key_size):
            raise ValueError(f"a latent cache has one head, whose value and key are multiples of {LATENT_MULTIPLE}")

    @property
    def kind(self) -> CacheKind:
        return CacheKind.WINDOW if self.window else CacheKind.FULL


@dataclass(frozen=True)
class StateCache:
    """Holds so many floats for a whole sequence, which start as zeros. The op that names it says what they mean."""

    name: str  # unique in its graph
    floats: int

    @property
    def kind(self) -> CacheKind:
        return CacheKind.STATE


@dataclass(frozen=True)
class EntryCache:
    """Holds one entry for each block of `ratio` tokens. An entry is both a key and a value, for all heads.

    Its bytes, in the type of the keys and padded with zeros, are cut into `ratio` slices. The cell of the block's last
    token holds the first, and the cells that follow hold the rest. So every cell is as large as any other, is written
    once, and depends on no later token.
    """

    name: str  # unique in its graph
    size: int
    ratio: int
    window: int | None = None  # as in AttentionCache, for a ratio of 1

    @property
    def kind(self) -> CacheKind:
        return CacheKind.WINDOW if self.window else CacheKind.FULL


Cache = AttentionCache | StateCache | EntryCache
