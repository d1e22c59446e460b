"""Ollama's chats."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta
from quart import Blueprint, Response

from llmsrv.chat.conversation import Conversation
from llmsrv.http.abilities import check_writes
from llmsrv.http.api.chats import MOST_MESSAGES
from llmsrv.http.api.ollama.bodies import WritingFields, own_fields
from llmsrv.http.api.ollama.holding import held_model, load_or_unload, reads
from llmsrv.http.api.ollama.messages import OllamaMessage, read_messages, read_ollama_tools
from llmsrv.http.api.ollama.output import ChatOutput, Output
from llmsrv.http.api.ollama.replies import Writing, answer, as_asked
from llmsrv.http.api.ollama.truncation import check_fits, fitted_chat
from llmsrv.http.api.openai.chat_tools import ChatTool
from llmsrv.http.api.toolbox import MOST_TOOLS
from llmsrv.http.caller import off_loop
from llmsrv.http.responses import Json

routes = Blueprint("ollama_chat", __name__)


class OllamaChat(WritingFields, kw_only=True):
    messages: Annotated[list[OllamaMessage], Meta(max_length=MOST_MESSAGES)] | None = None
    tools: Annotated[list[ChatTool], Meta(max_length=MOST_TOOLS)] | None = None


def _conversation(body: OllamaChat) -> Conversation:
    messages = read_messages(body.messages or [])
    conversation = Conversation(messages, read_ollama_tools(body.tools or []), variables=body.variables)
    last = messages[-1]
    is_blank = not (last["content"] or last["reasoning_content"] or last["tool_calls"])
    if len(messages) > 1 and last["role"] == "assistant" and is_blank:  # an app's place for the reply
        return replace(conversation, messages=messages[:-1], continues=False)
    return conversation


def _layout(output: Output) -> Json:
    message: Json = {"role": "assistant", "content": output.content}
    if output.thinking:
        message["thinking"] = output.thinking
    if output.calls:
        message["tool_calls"] = output.calls
    return {"message": message}


@routes.post("/api/chat")
@reads(OllamaChat)
async def chat(body: OllamaChat) -> Response:
    """Answer a chat, in Ollama's dialect. With no messages, load or unload the model."""
    if not body.messages:
        return await load_or_unload(body, _layout)
    fields = await off_loop(lambda: own_fields(body))
    model = await held_model(body, check_writes)
    job, dropped = await fitted_chat(lambda: _conversation(body), body, fields, model)
    check_fits(len(job.request.prompt), body, model)
    job = job._replace(request=as_asked(job.request, body, model))
    last_fields = {"messages_dropped": dropped} if dropped else {}
    return await answer(Writing(job.request, ChatOutput(job), _layout, lambda _: last_fields), body, model)
