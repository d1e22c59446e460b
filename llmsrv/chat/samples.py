"""Holds the small messages with which a template is probed. Each text is easy to find in a prompt."""

from typing import Any

from llmsrv.chat.conversation import Message


def call(name: str, call_id: str, value: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"x": value}}}


def offer(parameters: dict[str, Any]) -> list[dict[str, Any]]:
    """Gives the `tools` of a request that offers one tool."""
    return [{"type": "function", "function": {"name": "probe", "description": "@tool", "parameters": parameters}}]


TOOLS = offer({"type": "object", "properties": {"x": {"type": "string", "description": "Any"}}})
CALL, OTHER_CALL = call("probe", "a1b2c3d4e", "@value"), call("probe", "f5g6h7i8j", "@other")

SYSTEM: Message = {"role": "system", "content": "@system"}
USER: Message = {"role": "user", "content": "@user"}
AGAIN: Message = {"role": "user", "content": "@again"}
ASSISTANT: Message = {"role": "assistant", "content": "@assistant"}
CALLER: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT: Message = {"role": "tool", "content": "@result", "name": "probe", "tool_call_id": CALL["id"]}
OTHER_RESULT: Message = RESULT | {"content": "@second", "tool_call_id": OTHER_CALL["id"]}
