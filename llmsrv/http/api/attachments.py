"""Gathers the media in a chat's parts while a dialect reads them, and leaves a mark in the text for each."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from llmsrv.chat.image_marks import ImageMarks
from llmsrv.media.limits import MOST_IMAGES, check_total


class Attachment(NamedTuple):
    where: str  # in the request, for an error to name
    medium: str  # image, audio or video
    url: str  # or bare base64; empty if the part has neither
    detail: object = None
    placeholder: str = ""  # what the model reads if it cannot see it


@dataclass
class Gathered:
    marks: ImageMarks = field(default_factory=ImageMarks)
    attachments: list[Attachment] = field(default_factory=list)  # by the numbers of their marks


_gathered: ContextVar[Gathered | None] = ContextVar("gathered", default=None)


@contextmanager
def gathering() -> Iterator[Gathered]:
    """Makes `attach` gather, on this thread and until the block ends."""
    gathered = Gathered()
    before = _gathered.set(gathered)
    try:
        yield gathered
    finally:
        _gathered.reset(before)


def attach(attachment: Attachment) -> str:
    """Gives the text that stands for an attachment: a mark while they are gathered, and otherwise its placeholder."""
    if (gathered := _gathered.get()) is None:
        return attachment.placeholder
    gathered.attachments.append(attachment)
    check_total(len(gathered.attachments), MOST_IMAGES, "images")
    return gathered.marks.mark(len(gathered.attachments) - 1)
