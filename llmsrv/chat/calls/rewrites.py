"""Rewrites the calls in a history into the form that one syntax needs."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from llmsrv.chat import history
from llmsrv.chat.conversation import Message

SHORT_ID = 9
Call = dict[str, Any]


@dataclass(frozen=True)
class Rewrites:
    ids: Literal["kept", "short", "indexed"] = "kept"
    single_calls: bool = False
    preambles_as_reasoning: bool = False  # the template has no place for text before a call
    write_calls: Callable[[list[Call]], str] | None = None  # if the template cannot, so that they go in the content

    def apply(self, messages: list[Message]) -> list[Message]:
        if self.preambles_as_reasoning:
            messages = history.with_preambles_as_reasoning(messages)
        if self.single_calls:
            messages = history.with_single_calls(messages)
        if self.ids == "short":
            messages = [_with_short_ids(message) for message in messages]
        elif self.ids == "indexed":
            messages = _with_indexed_ids(messages)
        return [self._with_written_calls(message) for message in messages]

    def _with_written_calls(self, message: Message) -> Message:
        if not self.write_calls or "tool_calls" not in message:
            return message
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        return kept | {"content": message["content"] + self.write_calls(message["tool_calls"])}


def _with_short_ids(message: Message) -> Message:
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": _short(call["id"])} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return message | {"tool_call_id": _short(message.get("tool_call_id", ""))}
    return message


def _short(call_id: str) -> str:
    """Hashes an id of another form, so that a call matches its result and the next request has the same prefix."""
    if len(call_id) == SHORT_ID and call_id.isascii() and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:SHORT_ID]


def _with_indexed_ids(messages: list[Message]) -> list[Message]:
    """Gives calls and their results Kimi's ids, such as functions.f:0, in which it writes the tool's name."""
    result: list[Message] = []
    new_ids: dict[str, str] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            renamed = [call | {"id": f"functions.{call['function']['name']}:{at}"} for at, call in enumerate(calls)]
            new_ids |= {old["id"]: new["id"] for old, new in zip(calls, renamed, strict=True)}
            message = message | {"tool_calls": renamed}
        elif message.get("tool_call_id") in new_ids:
            message = message | {"tool_call_id": new_ids[message["tool_call_id"]]}
        result.append(message)
    return result
