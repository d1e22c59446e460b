"""The marks that stand for images in a message's content and in a prompt, both of which stay strings.

They are random and new for each request, so no client can type one.
"""

import secrets
from collections.abc import Mapping
from typing import NamedTuple

from llmsrv.media.tile import Image


class ImageMarks:
    """Writes and finds the marks of one request's images, which are numbered."""

    def __init__(self) -> None:
        self._edge = f"image{secrets.token_hex(12)}x"

    def mark(self, number: int) -> str:
        return f"{self._edge}{number}{self._edge}"

    def split(self, text: str) -> tuple[list[str], list[int]]:
        """Gives the texts before, between and after the marks, and the number of each mark."""
        pieces = text.split(self._edge)
        return pieces[::2], list(map(int, pieces[1::2]))

    def are_in(self, text: str) -> bool:
        return self._edge in text


class ChatImages(NamedTuple):
    marks: ImageMarks
    by_number: Mapping[int, Image]
    in_template: str  # what the model's own template writes for an image
