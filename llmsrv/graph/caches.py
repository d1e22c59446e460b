"""What ops remember between steps. An op names its cache in a field called `cache`."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

LATENT_MULTIPLE = 16  # of the sizes in a latent cache, so that kernels find a value at the start of a vector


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
    is_latent: bool = False  # only keys are stored, and a value is the last `value_size` dimensions of its key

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


Cache = AttentionCache | StateCache
