"""Carries a chat's images through its template.

A message's content stays a string, in which a mark stands for each image. Marks are random and new for each request, so
no client can type one. A template that knows images is given them as parts, and what it writes for each becomes the
mark again. Any other template passes the marks on as text.
"""

import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from llmsrv.chat.conversation import Message
from llmsrv.chat.marking import unmarked
from llmsrv.chat.samples import CALLER, RESULT, TOOLS, USER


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


def with_image_parts(
    messages: list[Message], marks: ImageMarks, takes_parts: Callable[[str], bool]
) -> tuple[list[Message], list[int]]:
    """Turns content with marks into parts, for the roles that take them. Also lists the images that became parts."""
    result: list[Message] = []
    listed: list[int] = []
    for message in messages:
        if not marks.are_in(message["content"]) or not takes_parts(message["role"]):
            result.append(message)
            continue
        (first, *texts), numbers = marks.split(message["content"])
        parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
        for text in texts:
            parts += {"type": "image"}, {"type": "text", "text": text}
        result.append(message | {"content": [part for part in parts if part.get("text") != ""]})
        listed += numbers
    return result, listed


def with_marks_back(prompt: str, written: str, marks: ImageMarks, numbers: list[int]) -> str | None:
    """Replaces each `written` with the next image's mark, or gives None if the template wrote too few or too many."""
    first, *rest = prompt.split(written)
    if len(rest) != len(numbers):
        return None
    return "".join([first, *(marks.mark(number) + text for number, text in zip(numbers, rest, strict=True))])


def shows_image_parts(
    probe: Callable[..., str], adapt: Callable[[list[Message]], list[Message]], role: str, written: str
) -> bool:
    """Tells whether a template writes `written` for an image in a list of parts, and keeps the texts beside it."""
    if unmarked(written) == written:  # it is no marker of this vocabulary, so a client could type it
        return False
    marks = ImageMarks()
    said = {"content": f"@before{marks.mark(0)}@after"}
    samples = {"user": [USER | said], "tool": [USER, CALLER, RESULT | said]}
    if role not in samples:
        return False
    messages, _ = with_image_parts(adapt(samples[role]), marks, lambda _: True)
    prompt = probe(*messages, tools=TOOLS) if role == "tool" else probe(*messages)
    return prompt.count(written) == 1 and "@before" in prompt and "@after" in prompt
