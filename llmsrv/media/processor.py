"""How each projector wants an image: its size, its tiles, and the markers around them in a prompt."""

import sys
from dataclasses import dataclass, replace
from typing import NamedTuple

from llmsrv.media import sizes
from llmsrv.media.sizes import Size

_LOW_DETAIL_SIDE = 512  # as at OpenAI
_GEMMA4_LEAST_TOKENS = 70  # of the budgets that it was trained with


class _Style(NamedTuple):
    resample: str
    in_template: str  # what the model's chat template writes for an image
    token: str  # holds the place of each of a tile's rows
    before: str = ""
    after: str = ""


_QWEN = _Style(
    "bicubic", "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"
)
_GEMMA4 = _Style("bicubic", "<|image|>", "<|image|>", "<|image>", "<image|>")
_AROUND = "<fake_token_around_image>"
_STYLES = {
    "idefics3": _Style("lanczos", "<image>", "<image>", f"{_AROUND}<global-img>", _AROUND),
    "qwen3vl_merger": _QWEN,
    "qwen2.5vl_merger": _QWEN,
    "gemma3": _Style(
        "bilinear", "<start_of_image>", "<image_soft_token>", "\n\n<start_of_image>", "<end_of_image>\n\n"
    ),
    "gemma4v": _GEMMA4,
    "gemma4uv": _GEMMA4,
    "pixtral": _Style("bicubic", "[IMG]", "[IMG]", "", "[IMG_END]"),
}


class Plan(NamedTuple):
    """Says what is done to an upright image of one size."""

    steps: tuple[Size, ...]  # it is resized to each in turn
    tile_side: int = 0  # if set, it is then cut into squares, row by row, and a last square shows all of it

    @property
    def grid(self) -> tuple[int, int]:
        """Gives the rows and the columns of the squares that are cut."""
        width, height = self.steps[-1]
        return (height // self.tile_side, width // self.tile_side) if self.tile_side else (0, 0)

    @property
    def tile_sizes(self) -> list[Size]:
        rows, columns = self.grid
        return [Size(self.tile_side, self.tile_side)] * (rows * columns + 1) if self.tile_side else [self.steps[-1]]


@dataclass(frozen=True)
class ImageProcessor:
    """The settings of one model's processor. Lengths are in pixels, and a limit of 0 is none."""

    projector: str
    token_side: int  # of the square that becomes one token
    tile_side: int = 0  # for a tower that takes one size: idefics3 and gemma3
    longest_side: int = 0  # for pixtral, and for idefics3, which cuts no tiles without it
    min_tokens: int = 0  # of one image
    max_tokens: int = 0  # Qwen's and Gemma 4's projectors need it
    resample: str = ""  # a filter's name in Pillow, if it is not the projector's usual one

    @property
    def filter_name(self) -> str:
        return (self.resample or _STYLES[self.projector].resample).upper()

    @property
    def in_template(self) -> str:
        return _STYLES[self.projector].in_template

    @property
    def image_token(self) -> str:
        return _STYLES[self.projector].token

    @property
    def row_breaks(self) -> bool:
        return self.projector == "pixtral"

    def with_low_detail(self) -> "ImageProcessor":
        """Gives the processor for a client that asks for few tokens."""
        if self.tile_side:
            return replace(self, longest_side=0)
        most = (_LOW_DETAIL_SIDE // self.token_side) ** 2
        if _STYLES[self.projector] is _GEMMA4:
            most = _GEMMA4_LEAST_TOKENS
        return replace(self, max_tokens=max(min(most, self.max_tokens or most), self.min_tokens))

    def plan(self, size: Size) -> Plan:
        if self.tile_side:
            return self._tiled(size) if self.longest_side else Plan((Size(self.tile_side, self.tile_side),))
        if _STYLES[self.projector] is _GEMMA4:
            return Plan((sizes.filling_area(size, self.token_side, self.max_tokens),))
        if self.projector == "pixtral":
            size = sizes.within_square(size, self.token_side, self.longest_side or max(size))
        return Plan((sizes.within_area(size, self.token_side, self.min_tokens, self.max_tokens or sys.maxsize),))

    def frame(self, plan: Plan) -> list[str]:
        """Gives the text before each tile in a prompt, and then the text after the last."""
        style, (rows, columns) = _STYLES[self.projector], plan.grid
        texts = [
            ("\n" if row and not column else "") + f"{_AROUND}<row_{row + 1}_col_{column + 1}>"
            for row in range(rows)
            for column in range(columns)
        ]
        return [*texts, f"\n\n{style.before}" if texts else style.before, style.after]

    def grid_tokens(self, plan: Plan) -> int:
        return sum(width * height for width, height in plan.tile_sizes) // self.token_side**2

    def _tiled(self, size: Size) -> Plan:
        """Takes the longest side, or one of fewer tiles if that would make too many tokens."""
        for longest in range(self.longest_side, 0, -self.tile_side):
            scaled = sizes.with_longest_side(size, longest)
            stretched = sizes.in_whole_tiles(scaled, self.tile_side)
            plan = Plan((scaled, stretched), self.tile_side if max(stretched) > self.tile_side else 0)
            if not self.max_tokens or self.grid_tokens(plan) <= self.max_tokens:
                break
        return plan
