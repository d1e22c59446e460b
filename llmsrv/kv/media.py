"""The rows of a prompt that the model reads as a tile's embeddings, and their keys."""

import hashlib
from dataclasses import dataclass

import numpy as np

from llmsrv.media.tile import Tile

_MEDIA_BIT = np.uint64(1 << 63)  # so that no key of a medium is a token's id


@dataclass(frozen=True, slots=True)
class Media:
    """Places a tile in a prompt. The tokens in its rows are only placeholders."""

    start: int
    tile: Tile
    continues_image: bool = False  # it is cut from the same image as the tile before it

    @property
    def stop(self) -> int:
        return self.start + self.tile.tokens

    def keys(self) -> list[int]:
        tile = self.tile
        stream = hashlib.shake_256(b"%d %d %d %b" % (tile.rows, tile.columns, tile.tokens, tile.digest))
        keys: list[int] = (np.frombuffer(stream.digest(8 * tile.tokens), "<u8") | _MEDIA_BIT).tolist()
        return keys
