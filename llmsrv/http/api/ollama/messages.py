"""Reads the messages and the tools of Ollama's chats."""

from dataclasses import replace
from typing import Any

from msgspec import Struct

from llmsrv.chat.conversation import Message, Schema, Tool
from llmsrv.http.api.chats import call_message
from llmsrv.http.api.content import json_text, medium_text
from llmsrv.http.api.ollama.bodies import Images
from llmsrv.http.api.openai.chat_tools import ChatTool, read_tools
from llmsrv.system.errors import RequestError

_MOST_TYPES = 7  # that JSON Schema has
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
    return tuple(replace(tool, parameters=_standard(tool.parameters)) for tool in read_tools(given))


def _standard(schema: Schema) -> Schema:
    """Drops the keywords that Go's clients send as null or as "" when they have no value, and mends the types."""
    schema = {name: value for name, value in schema.items() if value not in (None, "")}
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: _with_standard_type(each) for name, each in properties.items()}
    return schema


def _with_standard_type(schema: object) -> object:
    """Makes a list of a type such as "integer, string", which is how the Python client writes a union."""
    if not isinstance(schema, dict) or not isinstance(types := schema.get("type"), str) or "," not in types:
        return schema
    return schema | {"type": sorted(each.strip() for each in types.split(",", _MOST_TYPES))}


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
