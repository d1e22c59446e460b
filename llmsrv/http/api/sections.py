"""Finds a chat's messages among its prompt's tokens, so that the log can say in which one the cache was missed."""

from collections.abc import Sequence

import numpy as np

from llmsrv.chat.conversation import Conversation
from llmsrv.engine.misses import LONG_MISS_TOKENS, Section

_MOST_ABSENT = 16  # the search for a text that the template changed reads the whole prompt


def sections_of(conversation: Conversation, tokens: list[int], pieces: Sequence[bytes]) -> tuple[Section, ...]:
    """Searches from the end, since a short message's words may also stand in the tools, which come early."""
    if len(tokens) < LONG_MISS_TOKENS:
        return ()
    messages, images = conversation.messages, conversation.images
    spelled = [pieces[token] for token in tokens]
    text = b"".join(spelled)
    found: list[tuple[int, int, int]] = []
    place, absent = len(text), 0
    for number in reversed(range(len(messages))):
        content = messages[number]["content"] or ""
        if images:
            content = max(images.marks.split(content)[0], key=len)
        if not (said := content.strip().encode(errors="replace")):
            continue
        if (start := text.rfind(said, 0, place)) >= 0:
            found.append((start, start + len(said), number))
            place = start
        elif (absent := absent + 1) > _MOST_ABSENT:
            break
    ends = np.cumsum([len(piece) for piece in spelled])
    return tuple(
        Section(
            int(ends.searchsorted(start, "right")),
            int(ends.searchsorted(stop, "left")) + 1,
            f"message {number + 1} ({messages[number]['role']})",
        )
        for start, stop, number in reversed(found)
    )
