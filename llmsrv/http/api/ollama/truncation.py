"""Makes a chat's job within `num_ctx` and the server's context, by dropping its oldest turns if it allows that."""

from collections.abc import Callable
from contextlib import suppress

from llmsrv.chat.conversation import Conversation
from llmsrv.http.api.chats import ChatFields, ChatJob, chat_job, read_chat
from llmsrv.http.api.fitting import turn_starts, turns_to_drop, without_turns
from llmsrv.http.api.ollama.bodies import OllamaFields, WritingFields
from llmsrv.http.caller import caller, in_worker
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import PromptTooLongError, RequestError

_REPLY_SHARE = 8  # turns are dropped to keep an eighth of the context for the reply
_DROPPING_STEPS = 4  # about a quarter of the turns that fit go at once


def asks_for_more(body: OllamaFields, model: LoadedModel) -> bool:
    """Says whether `num_ctx` is over the server's context, and the model could have more."""
    return min(body.counts.num_ctx, model.card.trained_context) > model.card.context_length


def most_prompt_tokens(body: WritingFields, model: LoadedModel) -> int | None:
    """Gives the length over which a prompt loses its oldest parts, or None if it may lose none."""
    if not body.truncate or asks_for_more(body, model):
        return None
    context, counts = model.card.context_length, body.counts
    for_reply = context // _REPLY_SHARE
    if counts.num_predict > 0:
        for_reply = min(for_reply, counts.num_predict)
    return min(context - for_reply, counts.num_ctx) if counts.num_ctx > 0 else context - for_reply


def check_fits(tokens: int, body: OllamaFields, model: LoadedModel) -> None:
    """Refuses a prompt by the name of `num_ctx`, if that is why it is too long."""
    asked, context = body.counts.num_ctx, model.card.context_length
    if tokens > model.longest_prompt and asks_for_more(body, model):
        raise RequestError(
            f"`options.num_ctx` asks for {asked} tokens and the prompt has {tokens}, but the context here is "
            f"{context}; start the server with a larger --ctx-size, or send a `num_ctx` of {context}"
        )
    if not body.truncate and 0 < asked < tokens:
        raise RequestError(f"the prompt has {tokens} tokens, which is over `options.num_ctx`; raise it, or send less")


async def fitted_chat(
    read: Callable[[], Conversation], body: WritingFields, fields: ChatFields, model: LoadedModel
) -> tuple[ChatJob, int]:
    """Gives the job, and how many messages it leaves out."""
    model.check_room(caller().tenant)
    most = most_prompt_tokens(body, model)
    conversation = await read_chat(read, fields, model, must_fit=most is None)
    compiles = bool(conversation.tools) or fields.compiles_grammar(model)
    if most is None or len(turn_starts(conversation)) == 1:
        return await in_worker(lambda: chat_job(conversation, fields, model), slow=compiles), 0
    with suppress(PromptTooLongError):
        job = await in_worker(lambda: chat_job(conversation, fields, model), slow=compiles)
        if len(job.request.prompt) <= most:
            return job, 0
    caller().prompt_tokens = 0  # that prompt is given up

    def shortened() -> tuple[ChatJob, int]:
        kept = _shortened(conversation, fields, model, most)
        return chat_job(kept, fields, model), len(conversation.messages) - len(kept.messages)

    return await in_worker(shortened, slow=True)


def _shortened(conversation: Conversation, fields: ChatFields, model: LoadedModel, most: int) -> Conversation:
    """Drops turns in steps, so that the next few requests start at the same turn and find it in the cache."""
    last = len(turn_starts(conversation)) - 1
    least = turns_to_drop(conversation, fields, model, most)
    if least is None:
        return without_turns(conversation, last)
    step = 1 << ((last - least) // (2 * _DROPPING_STEPS)).bit_length()
    return without_turns(conversation, min(least + -least % step, last))
