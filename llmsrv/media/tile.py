"""A tile: the pixels that a tower encodes at once. Most images are one tile."""

import hashlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # RGB, [height, width, 3]


@dataclass(frozen=True, slots=True)
class Tile:
    """Describes a tile, whose pixels may have to be decoded again. Each call of `pixels` gives a new future."""

    digest: bytes  # of its pixels and its size
    height: int
    width: int
    rows: int  # of tokens
    columns: int
    tokens: int  # more than rows * columns if the tower puts a break between rows
    pixels: Callable[[], Future[Pixels]] = field(compare=False, repr=False)
    file_bytes: int = 0  # its share of the memory that `pixels` keeps alive

    @classmethod
    def of(cls, pixels: Pixels, token_side: int, *, row_breaks: bool = False) -> "Tile":
        """Makes a tile of pixels that are at hand."""
        height, width, _ = pixels.shape
        rows, columns = height // token_side, width // token_side
        tokens = token_count(rows, columns, row_breaks=row_breaks)
        return cls(digest_of(pixels), height, width, rows, columns, tokens, lambda: ready(pixels), pixels.nbytes)


class Image(NamedTuple):
    """An image as a prompt holds it."""

    tiles: list[Tile]
    frame: list[str]  # the text before each tile, and then the text after the last


def token_count(rows: int, columns: int, *, row_breaks: bool) -> int:
    return rows * columns + (rows - 1 if row_breaks else 0)


def digest_of(pixels: Pixels) -> bytes:
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()


def ready(pixels: Pixels) -> Future[Pixels]:
    future: Future[Pixels] = Future()
    future.set_result(pixels)
    return future
