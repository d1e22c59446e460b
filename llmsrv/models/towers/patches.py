"""Cuts a tile's pixels into patches, and puts them in the order in which a tower's rows stay."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from llmsrv.graph import Bytes, Floats, Ints
from llmsrv.graph.tower import LazyRows
from llmsrv.models.towers.file import TowerFile

Channels = tuple[float, ...]  # red, green and blue

HALVES = (0.5, 0.5, 0.5)
CLIP_MEAN, CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)

_Mean = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]
_Deviation = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]


@dataclass(frozen=True)
class Patching:
    """Says how pixels become rows. The patches that merge into one token lie in consecutive rows, left to right."""

    side: int  # of a patch, in pixels
    merge: int  # patches along a token's side
    gains: Channels  # a row holds byte * gain + offset
    offsets: Channels
    channels_first: bool = True  # a row is [3, side, side], or else [side, side, 3]

    @property
    def token_side(self) -> int:
        return self.side * self.merge

    @property
    def row_width(self) -> int:
        return 3 * self.side**2

    def token_grid(self, pixels: Bytes) -> tuple[int, int]:
        """Gives the rows and columns of a tile's tokens."""
        return pixels.shape[0] // self.token_side, pixels.shape[1] // self.token_side

    def places(self, pixels: Bytes) -> Ints:
        """Gives each row's y and x in patches, token by token in reading order."""
        token_y, token_x, y, x = np.indices((*self.token_grid(pixels), self.merge, self.merge), np.int32)
        return np.stack([token_y * self.merge + y, token_x * self.merge + x], axis=-1).reshape(-1, 2)

    def cut(self, pixels: Bytes, places: Ints) -> LazyRows:
        """Gives the normalized patches at these places."""
        height, width, _ = pixels.shape
        grid = pixels.reshape(height // self.side, self.side, width // self.side, self.side, 3)
        axes = (0, 2, 4, 1, 3) if self.channels_first else (0, 2, 1, 3, 4)
        grid, shape = grid.transpose(axes), (1, self.side, 1, self.side, 3)
        gains, offsets = (
            np.broadcast_to(np.array(each, np.float32), shape).transpose(axes).ravel()
            for each in (self.gains, self.offsets)
        )

        def make(rows: slice) -> Floats:
            patches: Floats = grid[places[rows, 0], places[rows, 1]].reshape(-1, self.row_width) * gains + offsets
            return patches

        return LazyRows(len(places), make)

    def merged(self, hidden: Floats) -> Floats:
        """Puts the rows of each token side by side."""
        return hidden.reshape(len(hidden) // self.merge**2, -1)

    def pooled(self, hidden: Floats) -> LazyRows:
        """Gives the mean of each token's rows."""
        tokens = hidden.reshape(-1, self.merge**2, hidden.shape[1])
        return LazyRows(len(tokens), lambda rows: tokens[rows].mean(axis=1))


def read_patching(file: TowerFile, side: int, merge: int, mean: Channels, deviation: Channels) -> Patching:
    """Reads how pixels are normalized. `mean` and `deviation` serve for a folder that does not say."""
    settings = file.processor
    file.expect_in(settings, "do_rescale", True)
    if settings.get("do_normalize", bool, True):
        mean = settings.get(file.key("image_mean", "image_mean"), tuple[_Mean, _Mean, _Mean], file.pick(None, mean))
        deviation = settings.get(
            file.key("image_std", "image_std"), tuple[_Deviation, _Deviation, _Deviation], file.pick(None, deviation)
        )
    else:
        mean, deviation = (0, 0, 0), (1, 1, 1)
    rescale = settings.positive("rescale_factor", 1 / 255)
    gains = tuple(rescale / each for each in deviation)
    return Patching(side, merge, gains, tuple(-each / spread for each, spread in zip(mean, deviation, strict=True)))
