"""Finds the reasoning that a client left at the start of an assistant's content, between the model's own markers."""

from collections.abc import Iterable

from llmsrv.chat.conversation import Message
from llmsrv.chat.marking import marked
from llmsrv.chat.template import ChatTemplate

_KNOWN = {"</think>": "<think>", "<channel|>": "<|channel>"}


class InlineReasoning:
    """Marks the two ends of such reasoning, so that the template finds them. Any other marker stays text."""

    def __init__(self, template: ChatTemplate, sample: str) -> None:
        """Takes the markers from the template's source, and from a prompt in case it assembles them."""
        self._written = template.markers_in(template.source) | template.markers_in(sample)
        self._openers = _KNOWN | _thinking_pairs(self._written)

    def mark(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        content: str = message["content"]
        for closer, opener in self._openers.items():
            thought, closed, answer = content.partition(closer)
            space, opened, rest = thought.partition(opener)
            if opened and not space.strip():
                thought = space + marked(opener) + rest
            # A prompt may have opened the reasoning, so the closer can come alone.
            elif opened or not closed or closer not in self._written or "reasoning_content" in message:
                continue
            return message | {"content": thought + (marked(closer) if closed else "") + answer}
        return message


def _thinking_pairs(markers: Iterable[str]) -> dict[str, str]:
    """Pairs closers such as </seed:think> and [/THINK] with their openers."""
    closers = sorted(marker for marker in markers if marker[1:2] == "/" and "think" in marker.lower())
    return {closer: closer.replace("/", "", 1) for closer in closers}
