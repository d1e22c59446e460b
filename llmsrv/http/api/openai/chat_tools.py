"""Reads the tools of chat completions and the choice among them, and writes their calls."""

from typing import Literal

from msgspec import Struct

from llmsrv.chat.conversation import CallArguments, CallStart, Tool, ToolCall
from llmsrv.http.api.chats import call_message
from llmsrv.http.api.fields import Schema
from llmsrv.http.api.openai.custom_tools import InputFormat, InputReader, custom_tool
from llmsrv.http.api.toolbox import Choice, warn_of_hosted_tool
from llmsrv.http.responses import Json
from llmsrv.system.errors import RequestError


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Schema | None = None


class _Custom(Struct):
    name: str
    description: str | None = None
    format: InputFormat | None = None


class ChatTool(Struct):
    type: str | None = None
    function: _Function | None = None
    custom: _Custom | None = None

    @property
    def name(self) -> str | None:
        definition = self.function or self.custom
        return definition.name if definition else None


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[ChatTool]


class ToolSelection(ChatTool):
    allowed_tools: _Allowed | None = None


def read_tools(given: list[ChatTool]) -> tuple[Tool, ...]:
    tools = []
    for place, tool in enumerate(given):
        if tool.function:
            tools.append(Tool(tool.function.name, tool.function.description or "", tool.function.parameters or {}))
        elif tool.custom:
            tools.append(custom_tool(tool.custom.name, tool.custom.description or "", tool.custom.format))
        elif tool.type is None or tool.type in ("function", "custom"):
            raise RequestError(f"`tools[{place}]` has no `{tool.type or 'function'}`; put its definition there")
        else:
            warn_of_hosted_tool(tool.type)
    return tuple(tools)


def read_choice(given: Literal["auto", "none", "required"] | ToolSelection) -> Choice:
    if isinstance(given, str):
        return Choice(given, None, None)
    if allowed := given.allowed_tools:
        return Choice(allowed.mode, None, frozenset(tool.name for tool in allowed.tools if tool.name))
    if given.name is None:
        raise RequestError("`tool_choice` has no `function`, `custom` or `allowed_tools`; add one")
    return Choice("required", given.name, None)


class CallWriter:
    """Writes calls in the shape of their tools. A stream needs one writer for each choice."""

    def __init__(self, tools: list[ChatTool] | None) -> None:
        self._custom = {tool.name for tool in tools or () if not tool.function}
        self._input: InputReader | None = None  # while a custom tool's call is streamed

    def whole(self, call: ToolCall) -> Json:
        if call.name not in self._custom:
            return call_message(*call)
        custom = {"name": call.name, "input": InputReader().feed(call.arguments)}
        return {"id": call.id, "type": "custom", "custom": custom}

    def piece(self, delta: CallStart | CallArguments) -> Json:
        if isinstance(delta, CallStart):
            self._input = InputReader() if delta.name in self._custom else None
            return {"index": delta.index} | self.whole(ToolCall(delta.id, delta.name, ""))
        if self._input:
            return {"index": delta.index, "custom": {"input": self._input.feed(delta.text)}}
        return {"index": delta.index, "function": {"arguments": delta.text}}
