"""Finds how many of a chat's oldest turns must go for it to fit the context."""

from bisect import bisect_left
from dataclasses import replace

from llmsrv.chat.conversation import Conversation
from llmsrv.http.api.chats import check_said, encode_chat, render
from llmsrv.http.api.openai.chat import ChatCompletion
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import PromptTooLongError

_PROMPT_SHARE = 0.7  # the rest is for the reply, and saves dropping again at the very next turn


def turns_to_drop(conversation: Conversation, fields: ChatCompletion, model: LoadedModel) -> int | None:
    """Counts the turns to drop, or gives None if the last alone is too long. Call it off the event loop."""
    messages = conversation.messages
    starts = [place for place, message in enumerate(messages) if message["role"] == "user"] or [0]

    def tokens_without(turns: int) -> int:
        kept = replace(conversation, messages=messages[: starts[0]] + messages[starts[turns] :])
        try:
            check_said(kept, model)
            return len(encode_chat(render(kept, fields, model), model))
        except PromptTooLongError:
            return model.card.context_length

    most = len(starts) - 1
    if tokens_without(most) >= model.card.context_length:
        return None
    return bisect_left(
        range(most), True, key=lambda turns: tokens_without(turns) <= _PROMPT_SHARE * model.card.context_length
    )
