"""Renders the small conversations from which a template's syntax is inferred."""

import time
from typing import Any

from llmsrv.chat.calls.rewrites import Call, Rewrites
from llmsrv.chat.conversation import Message
from llmsrv.chat.template import ChatTemplate
from llmsrv.system.errors import RequestError

TEXT, THOUGHT, RESULT, DESCRIPTION = "@text", "@thought", "@result", "@tool"
NAME, OTHER_NAME = "probe", "second"
KEY, OTHER_KEY = "first_key", "later_key"
IDS = ("a1b2c3d4e", "f5g6h7i8j")

_TYPES = {KEY: "string", OTHER_KEY: "string", "whole": "integer", "real": "number", "truth": "boolean"}
_PROPERTIES = {name: {"type": kind, "description": "Any"} for name, kind in _TYPES.items()} | {
    "nothing": {"type": "null", "description": "Any"},
    "list": {"type": "array", "description": "Any", "items": {}},
    "map": {"type": "object", "description": "Any", "additionalProperties": True},
}
PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}

_QUESTION = "@user"
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": DESCRIPTION, "parameters": PARAMETERS}}
    for name in (NAME, OTHER_NAME)
]
# All the renderings of a published template take a fraction of a second, and each is a few thousand characters long.
_MOST_SECONDS = 10.0
_LONGEST_PROMPT = 1 << 17
_LONGEST_REPLY = 1 << 13


def call(name: str, arguments: dict[str, Any], call_id: str = "") -> Call:
    call_id = call_id or IDS[0 if name == NAME else 1]
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def said(text: str = "", *calls: Call, **fields: Any) -> Message:
    return {"role": "assistant", "content": text, **fields} | ({"tool_calls": list(calls)} if calls else {})


class Probes:
    """Gives an empty text where the template fails or writes too much, and for everything once time is up."""

    def __init__(self, template: ChatTemplate, variables: dict[str, Any]) -> None:
        self.template = template
        self._variables = variables | {"enable_thinking": True}
        self._deadline = time.monotonic() + _MOST_SECONDS
        self._rendered: dict[str, str] = {}

    def offer(self, rewrites: Rewrites) -> str:
        """Gives the whole prompt for a question."""
        return self._render([], rewrites, add_generation_prompt=True)

    def prompt(self, rewrites: Rewrites) -> str:
        """Gives what follows the user's question in a prompt."""
        return _after_question(self.offer(rewrites))

    def reply(self, message: Message, rewrites: Rewrites) -> str:
        """Gives what follows the user's question in a conversation that ends with this message."""
        return _after_question(self._render([message], rewrites, add_generation_prompt=False))

    def exchange(self, message: Message, rewrites: Rewrites) -> str:
        """Gives the whole prompt that follows this message's calls and their results."""
        results = [
            {"role": "tool", "content": RESULT, "name": each["function"]["name"], "tool_call_id": each["id"]}
            for each in message["tool_calls"]
        ]
        return self._render([message, *results], rewrites, add_generation_prompt=True)

    def _render(self, messages: list[Message], rewrites: Rewrites, *, add_generation_prompt: bool) -> str:
        messages = rewrites.apply([{"role": "user", "content": _QUESTION}, *messages])
        key = repr((messages, rewrites.tools_place, add_generation_prompt))
        if key not in self._rendered and time.monotonic() < self._deadline:
            variables = self._variables | rewrites.tool_variables(_TOOLS)
            try:
                text = self.template.render(messages, add_generation_prompt=add_generation_prompt, **variables)
            except RequestError:
                text = ""
            self._rendered[key] = text if len(text) <= _LONGEST_PROMPT else ""
        return self._rendered.get(key, "")


def _after_question(text: str) -> str:
    _, found, rest = text.rpartition(_QUESTION)
    return rest if found and len(rest) <= _LONGEST_REPLY else ""
