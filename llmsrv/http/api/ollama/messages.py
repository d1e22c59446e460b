"""Reads the messages and the tools of Ollama's chats."""

from dataclasses import replace
from typing import Any

from msgspec import Struct

from llmsrv.chat.conversation import Message, Tool
from llmsrv.http.api.chats import call_message
from llmsrv.http.api.content import json_text, medium_text
from llmsrv.http.api.ollama.bodies import Images
from llmsrv.http.api.openai.chat_tools import ChatTool, read_tools
from llmsrv.system.errors import RequestError

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class _OllamaCalled(Struct):
    name: str
    arguments: dict[str, Any] | str | None = None


class _OllamaCall(Struct):
    function: _OllamaCalled
    id: str | None = None


class OllamaMessage(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: Images | None = None
    tool_calls: list[_OllamaCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


def read_messages(given: list[OllamaMessage]) -> list[Message]:
    return [_message(message, f"messages[{place}]") for place, message in enumerate(given)]


def with_images(text: str, images: list[str] | None, where: str) -> str:
    """Puts the images before the text, as Ollama does."""
    marks = [medium_text("image", image, f"{where}[{place}]") for place, image in enumerate(images or ())]
    return "\n".join([*marks, text] if text else marks)


def read_ollama_tools(given: list[ChatTool]) -> tuple[Tool, ...]:
    return tuple(replace(tool, parameters=_without_blanks(tool.parameters)) for tool in read_tools(given))


def _without_blanks(schema: dict[str, Any]) -> dict[str, Any]:
    """Drops the keywords that Go's clients send as null or as "" when they have no value."""
    return {name: value for name, value in schema.items() if value not in (None, "")}


def _message(message: OllamaMessage, where: str) -> Message:
    if (role := _ROLES.get(message.role.lower())) is None:
        raise RequestError(f"`{where}.role` is unknown; send system, user, assistant or tool")
    return {
        "role": role,
        "content": with_images(message.content or "", message.images, f"{where}.images"),
        "name": message.tool_name,
        "reasoning_content": message.thinking,
        "tool_calls": [_call(call) for call in message.tool_calls or ()],
        "tool_call_id": message.tool_call_id,
    }


def _call(call: _OllamaCall) -> Message:
    arguments = call.function.arguments or {}
    text = arguments if isinstance(arguments, str) else json_text(arguments)
    return call_message(call.id or "", call.function.name, text)
