"""Takes out the line that Claude Code puts first in its system prompt for Anthropic's billing.

Parts of it change with each request or each conversation, so no cached prefix would reach past it.
"""

import re

from llmsrv.chat.conversation import Message

_NAME = "x-anthropic-billing-header:"
# A proxy may have joined the next block to it, with nothing between them.
_LINE = re.compile(rf"{_NAME}(?<![^\n]{_NAME})(?: ?[\w-]{{1,40}}=[^;\s]{{0,200}};?){{1,32}} ?(?:\r?\n){{0,2}}")


def without_attribution(messages: list[Message]) -> list[Message]:
    """Looks in system messages, and at the start of the first message, where a proxy may have moved them."""
    kept = []
    for place, message in enumerate(messages):
        text = message["content"]
        found = None
        if message["role"] == "system":
            found = _LINE.search(text)
        elif place == 0:
            found = _LINE.match(text)
        if not found:
            kept.append(message)
        elif (rest := text[: found.start()] + text[found.end() :]) or len(messages) == 1:
            kept.append(message | {"content": rest})
    return kept
