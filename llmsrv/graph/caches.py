"""What ops remember between steps. An op names its cache in a field called `cache`."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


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


@dataclass(frozen=True)
class AttentionCache:
    """Holds the keys and values of each token. One op writes it, and later ones may read it too."""

    name: str  # unique in its graph
    kv_heads: int
    key_size: int
    value_size: int
    rotation: Rotation | None  # the rope that cached keys go through when their position changes
    window: int | None = None  # a token sees this many positions, itself included; None is all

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
