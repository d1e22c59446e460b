"""Reads the messages of chat completions."""

from typing import Any, Literal

from msgspec import Struct

from llmsrv.chat.conversation import Message
from llmsrv.chat.history import paragraphs
from llmsrv.http.api.chats import call_message
from llmsrv.http.api.content import Part, Parts, fields_text, json_text, message_text, placeholder, text_of
from llmsrv.http.api.openai.custom_tools import input_as_arguments
from llmsrv.system.errors import RequestError

_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")


class _Called(Struct):
    name: str | None = None
    arguments: Any = None
    input: str | None = None


class _Call(Struct):
    id: str | None = None
    type: str | None = None
    function: _Called | None = None
    custom: _Called | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts | Part | None = None
    images: list[Part | str] | None = None
    name: str | None = None
    refusal: str | None = None
    audio: Part | None = None
    reasoning_content: str | None = None
    reasoning: Parts | Part | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Called | None = None
    tool_call_id: str | None = None


def read_messages(given: list[ChatMessage]) -> list[Message]:
    return [_message(message, f"messages[{place}]") for place, message in enumerate(given)]


def _message(message: ChatMessage, where: str) -> Message:
    content, thought = message.content, ""
    if content is None and not message.images and message.role not in ("assistant", "tool", "function"):
        raise RequestError(f"`{where}` has no `content`; add it")
    if message.role == "assistant" and isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in _THOUGHTS]
        thought = "\n".join(text_of(part.get("thinking") or part.get("text")) for part in thoughts)
        content = [part for part in content if isinstance(part, str) or part.get("type") not in _THOUGHTS]
    heard = (fields_text(message.audio.get("transcript")) or placeholder("audio")) if message.audio else ""
    calls = message.tool_calls or ([_Call(function=message.function_call)] if message.function_call else [])
    return {
        "role": {"developer": "system", "function": "tool"}.get(message.role, message.role),
        "content": paragraphs(message_text(content, message.images, where), message.refusal or "", heard),
        "name": message.name,
        "reasoning_content": message.reasoning_content or text_of(message.reasoning) or thought,
        "tool_calls": [_call(call, f"{where}.tool_calls[{place}]") for place, call in enumerate(calls)],
        "tool_call_id": message.tool_call_id,
    }


def _call(call: _Call, where: str) -> Message:
    if call.custom:
        return call_message(call.id or "", call.custom.name or "", input_as_arguments(call.custom.input or ""))
    if call.function:
        arguments = call.function.arguments
        text = arguments if isinstance(arguments, str) else json_text(arguments or {})
        return call_message(call.id or "", call.function.name or "", text)
    if call.type is None or call.type in ("function", "custom"):
        raise RequestError(f"`{where}` has no `{call.type or 'function'}`; add it")
    return call_message(call.id or "", call.type, "{}")  # of a tool that another server ran
