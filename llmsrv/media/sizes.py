"""The rules by which models' processors choose the size that an image is resized to.

Each rounds as the model's own does, in floating point, since a token more or less is another input than it was
trained on.
"""

from math import ceil, floor, sqrt
from typing import NamedTuple


class Size(NamedTuple):
    width: int
    height: int


def within_area(size: Size, side: int, min_tokens: int, max_tokens: int) -> Size:
    """Gives the nearest size in whole tokens, scaled only if they are too few or too many. This is Qwen's rule."""
    area, token_area = size.width * size.height, side * side
    columns, rows = (round(length / side) for length in size)
    if columns * rows > max_tokens:
        shrink = sqrt(area / (max_tokens * token_area))
        columns, rows = (floor(length / shrink / side) for length in size)
    elif columns * rows < max(min_tokens, 1):
        grow = sqrt(max(min_tokens, 1) * token_area / area)
        columns, rows = (ceil(length * grow / side) for length in size)
    columns, rows = max(columns, 1), max(rows, 1)
    if columns * rows > max_tokens:  # a thin strip, or limits that are close together
        return filling_area(size, side, max_tokens)
    return Size(columns * side, rows * side)


def filling_area(size: Size, side: int, max_tokens: int) -> Size:
    """Gives the largest size in whole tokens that has no more than so many. This is Gemma 4's rule."""
    scale = sqrt(max_tokens * side * side / (size.width * size.height))
    columns, rows = (min(max(floor(scale * length / side), 1), max_tokens) for length in size)
    return Size(columns * side, rows * side)


def within_square(size: Size, side: int, longest: int) -> Size:
    """Shrinks a size to fit a square, and rounds it up to whole tokens. This is Pixtral's rule."""
    shrink = max(max(size) / longest, 1)
    return Size(*(_rounded_up(floor(length / shrink), side) for length in size))


def with_longest_side(size: Size, longest: int) -> Size:
    """Scales a size up or down, and makes its shorter side even. This is the first of Idefics 3's two resizings."""
    shorter = _shorter_side(size, longest)
    shorter = max(shorter + shorter % 2, 1)
    return Size(longest, shorter) if size.width >= size.height else Size(shorter, longest)


def in_whole_tiles(size: Size, tile_side: int) -> Size:
    """Stretches a size to whole tiles. This is the second."""
    longest = _rounded_up(max(size), tile_side)
    shorter = _rounded_up(_shorter_side(size, longest), tile_side)
    return Size(longest, shorter) if size.width >= size.height else Size(shorter, longest)


def _shorter_side(size: Size, longest: int) -> int:
    aspect = size.width / size.height
    return int(longest / aspect if size.width >= size.height else longest * aspect)


def _rounded_up(length: int, step: int) -> int:
    return max(ceil(length / step), 1) * step
