"""Reads a chat for a model that sees.

An image that cannot be read is an error only in the newest turn, where the user can replace it. In a tool's result or
an earlier turn it becomes a placeholder, since a client sends its history again and its session could never go on.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from llmsrv.chat.conversation import Conversation, Message
from llmsrv.chat.image_marks import ChatImages
from llmsrv.http.api.attachments import Attachment, Gathered, gathering
from llmsrv.http.api.image_loading import ImageLoader
from llmsrv.http.caller import off_loop
from llmsrv.kv.tenants import Root
from llmsrv.media.processor import ImageProcessor
from llmsrv.media.tile import Image
from llmsrv.system.errors import RequestError

_Numbered = dict[int, Attachment]


async def read_with_images(
    read: Callable[[], Conversation], processor: ImageProcessor, root: Root, context_length: int | None
) -> Conversation:
    def gather() -> tuple[Conversation, Gathered, _Numbered, _Numbered]:
        with gathering() as gathered:
            conversation = read()
        return conversation, gathered, *_newest_and_others(conversation, gathered)

    conversation, gathered, newest, others = await off_loop(gather)
    if not newest and not others:
        return conversation
    images = await ImageLoader(processor, root).load(newest, others, context_length)
    messages = await off_loop(lambda: [_settled(message, gathered, images) for message in conversation.messages])
    seen = ChatImages(gathered.marks, images, processor.in_template) if images else None
    return replace(conversation, messages=messages, images=seen)


def _newest_and_others(conversation: Conversation, gathered: Gathered) -> tuple[_Numbered, _Numbered]:
    """Sorts the attachments by whether they are in the newest turn, which a prefill of the reply does not end."""
    newest: _Numbered = {}
    others: _Numbered = {}
    messages = conversation.messages if gathered.attachments else []
    for place, message in enumerate(messages):
        numbered = {number: gathered.attachments[number] for number in gathered.marks.split(message["content"])[1]}
        if message["role"] == "assistant" and place < len(messages) - 1:
            others |= newest
            newest = {}
        elif message["role"] == "assistant" and numbered and conversation.continues is not False:
            where = next(iter(numbered.values())).where
            raise RequestError(f"`{where}` is in a message that the model is to continue; move it to a user's message")
        (others if message["role"] in ("tool", "assistant") else newest).update(numbered)
    return newest, others


def _settled(message: Message, gathered: Gathered, images: Mapping[int, Image]) -> Message:
    """Puts placeholders for what was not read, and drops the line breaks that joined each image to its neighbours."""
    texts, numbers = gathered.marks.split(message["content"])
    if not numbers:
        return message
    between = []
    for place, number in enumerate(numbers):
        if number in images:
            texts[place], texts[place + 1] = texts[place].removesuffix("\n"), texts[place + 1].removeprefix("\n")
        between.append(gathered.marks.mark(number) if number in images else gathered.attachments[number].placeholder)
    return message | {"content": "".join(text + after for text, after in zip(texts, [*between, ""], strict=True))}
