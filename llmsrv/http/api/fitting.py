"""Finds how many of a chat's oldest turns must go for it to fit the context."""

from bisect import bisect_left
from dataclasses import replace

from llmsrv.chat.conversation import Conversation
from llmsrv.http.api.chats import ChatFields, check_said, encode_chat, render
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import PromptTooLongError

_PROMPT_SHARE = 0.7  # the rest is for the reply, and saves dropping again at the very next turn


def turn_starts(conversation: Conversation) -> list[int]:
    return [place for place, message in enumerate(conversation.messages) if message["role"] == "user"] or [0]


def without_turns(conversation: Conversation, turns: int) -> Conversation:
    """Drops the oldest turns, but no system message."""
    messages, starts = conversation.messages, turn_starts(conversation)
    systems = [each for each in messages[starts[0] : starts[turns]] if each["role"] == "system"]
    return replace(conversation, messages=messages[: starts[0]] + systems + messages[starts[turns] :])


def turns_to_drop(
    conversation: Conversation, fields: ChatFields, model: LoadedModel, wanted_tokens: int | None = None
) -> int | None:
    """Counts the turns to drop, or gives None if the last alone is too long. Call it off the event loop."""

    def tokens_without(turns: int) -> int:
        kept = without_turns(conversation, turns)
        try:
            check_said(kept, model)
            return len(encode_chat(render(kept, fields, model), model))
        except PromptTooLongError:
            return model.card.context_length

    most = len(turn_starts(conversation)) - 1
    if tokens_without(most) >= model.card.context_length:
        return None
    wanted = wanted_tokens or _PROMPT_SHARE * model.card.context_length
    return bisect_left(range(most), True, key=lambda turns: tokens_without(turns) <= wanted)
