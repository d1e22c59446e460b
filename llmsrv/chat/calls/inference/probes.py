"""Renders the small conversations from which a template's syntax is inferred."""

from typing import Any

from llmsrv.chat.calls.rewrites import Call, Rewrites
from llmsrv.chat.conversation import Message
from llmsrv.chat.renderer import Renderer

TEXT, THOUGHT, RESULT, DESCRIPTION = "@text", "@thought", "@result", "@tool"
NAME, OTHER_NAME = "probe", "second"
KEY, OTHER_KEY = "first_key", "later_key"
IDS = ("a1b2c3d4e", "f5g6h7i8j")

_QUESTION = "@user"
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "Any"} for key in (KEY, OTHER_KEY)},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": DESCRIPTION, "parameters": _PARAMETERS}}
    for name in (NAME, OTHER_NAME)
]
_LONGEST_PROMPT = 1 << 17
_LONGEST_REPLY = 1 << 13


def call(name: str, arguments: dict[str, Any], call_id: str = "") -> Call:
    call_id = call_id or IDS[0 if name == NAME else 1]
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def said(text: str = "", *calls: Call, **fields: Any) -> Message:
    return {"role": "assistant", "content": text, **fields} | ({"tool_calls": list(calls)} if calls else {})


class Probes:
    """Gives an empty text where the template fails, is too slow or writes too much."""

    def __init__(self, renderer: Renderer, rewrites: Rewrites) -> None:
        self.template, self.rewrites = renderer.template, rewrites
        self._renderer = renderer
        self._rendered: dict[str, str] = {}

    def offer(self) -> str:
        """Gives the whole prompt for a question."""
        return self._render([], add_generation_prompt=True)

    def prompt(self) -> str:
        """Gives what follows the user's question in a prompt."""
        return _after_question(self.offer())

    def reply(self, message: Message) -> str:
        """Gives what follows the user's question in a conversation that ends with this message."""
        return _after_question(self._render([message], add_generation_prompt=False))

    def earlier_reply(self, message: Message) -> str:
        """Gives the same for a conversation in which the user speaks again."""
        return _after_question(
            self._render([message, {"role": "user", "content": "@again"}], add_generation_prompt=False)
        )

    def exchange(self, message: Message) -> str:
        """Gives the whole prompt that follows this message's calls and their results."""
        results = [
            {"role": "tool", "content": RESULT, "name": each["function"]["name"], "tool_call_id": each["id"]}
            for each in message["tool_calls"]
        ]
        return self._render([message, *results], add_generation_prompt=True)

    def _render(self, messages: list[Message], **options: bool) -> str:
        messages = self.rewrites.apply([{"role": "user", "content": _QUESTION}, *messages])
        if (key := repr((messages, options))) not in self._rendered:
            text = self._renderer.probe(*messages, tools=_TOOLS, enable_thinking=True, **options)
            self._rendered[key] = text if len(text) <= _LONGEST_PROMPT else ""
        return self._rendered[key]


def _after_question(text: str) -> str:
    _, found, rest = text.rpartition(_QUESTION)
    return rest if found and len(rest) <= _LONGEST_REPLY else ""
