"""Hands a chat's images to a template that knows them, as parts, and finds where it wrote each.

Any other template is given the images' marks within the text, and passes them on.
"""

from collections.abc import Callable
from typing import Any

from llmsrv.chat.conversation import Message
from llmsrv.chat.image_marks import ImageMarks
from llmsrv.chat.marking import unmarked
from llmsrv.chat.samples import CALLER, RESULT, TOOLS, USER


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
