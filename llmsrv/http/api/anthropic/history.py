"""Reads Anthropic's tools, turns and content blocks into messages."""

from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from llmsrv.chat.conversation import Message, Tool
from llmsrv.chat.history import paragraphs
from llmsrv.http.api.chats import call_message
from llmsrv.http.api.content import Part, Parts, fields_text, image_parts, json_text, text_of
from llmsrv.http.api.fields import Schema
from llmsrv.http.api.toolbox import Toolbox, check_distinct, warn_of_hosted_tool
from llmsrv.http.body import as_shape

_UNSAID = ("redacted_thinking", "fallback", "compaction")  # a compaction that has a summary is read apart

_Placed = tuple[str, Part]  # a block, after where it is in the request


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: Parts = ""
    clear_at: str | None = None
    images: list[Part | str] | None = None


class ClientTool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[Any] | None = None
    defer_loading: bool | None = None


class _ToolUse(Struct):
    name: str
    id: str | None = None
    input: Any = None


class _ToolResult(Struct):
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None


class _Changed(Struct):
    name: str = ""
    definition: ClientTool | None = None


class _ToolChange(Struct):
    type: str
    tool: _Changed


class _Compaction(Struct):
    content: Parts
    tool_changes: list[Part] | None = None


def read_tools(offered: list[ClientTool]) -> Toolbox:
    toolbox = Toolbox()
    own = [each for each in offered if _declare(each, toolbox)]
    check_distinct(each.name for each in own)
    eager = [each for each in own if not each.defer_loading]
    # Anthropic's own search does not run here, so what only that could find is listed from the start.
    is_searched = any((each.type or "").startswith("tool_search_tool") for each in offered)
    toolbox.list_first(each.name for each in (own if is_searched else eager))
    return toolbox


def _declare(tool: ClientTool, toolbox: Toolbox) -> bool:
    if tool.type is not None and tool.type != "custom":
        warn_of_hosted_tool(tool.type)
        return False
    examples = "\n".join(f"Example: {json_text(each)}" for each in tool.input_examples or ())
    toolbox.declare(Tool(tool.name, paragraphs(tool.description or "", examples), tool.input_schema or {}))
    return True


def read_turns(turns: list[Turn], toolbox: Toolbox) -> list[Message]:
    """Gives the messages of the turns, and makes in `toolbox` the changes that they hold."""
    last_user = max((place for place, turn in enumerate(turns) if turn.role == "user"), default=-1)
    blocks: list[tuple[str, _Placed]] = []
    for place, turn in enumerate(turns):
        is_cleared = turn.clear_at == "next_user_message" and place < last_user
        content = [turn.content] if isinstance(turn.content, str) else turn.content or [""]
        blocks += [(turn.role, each) for each in image_parts(turn.images, f"messages[{place}]")]
        for at, given in enumerate(content):
            where = f"messages[{place}].content[{at}]"
            block = {"type": "text", "text": given} if isinstance(given, str) else given
            if block.get("type") == "compaction" and block.get("content"):  # it stands for all that came before it
                compaction = as_shape(block, _Compaction, where)
                summary = {"type": "text", "text": f"A summary of the chat so far:\n{text_of(compaction.content)}"}
                blocks = [("user", (where, each)) for each in (summary, *(compaction.tool_changes or ()))]
            elif not (is_cleared and block.get("type") == "text"):
                blocks.append((turn.role, (where, block)))
    messages = []
    # Anthropic reads neighbours of one role as a single turn.
    for role, run in groupby(blocks, lambda each: each[0]):
        messages += _turn_messages(role, [placed for _, placed in run], toolbox)
    return messages


class _Draft:
    """Gathers the blocks of one message."""

    def __init__(self, role: str) -> None:
        self._role = role
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[Message] = []

    @property
    def is_empty(self) -> bool:
        return not (self.texts or self.thoughts or self.calls)

    def message(self) -> Message:
        said = {"content": "\n".join(self.texts), "reasoning_content": "\n".join(self.thoughts)}
        return {"role": self._role, **said, "tool_calls": self.calls}


def _turn_messages(role: str, blocks: list[_Placed], toolbox: Toolbox) -> list[Message]:
    """Turns one turn into messages. A user's tool results come first, and those of a server split its turn."""
    messages, draft = [], _Draft(role)
    for where, block in blocks:
        kind = str(block.get("type"))
        if kind.endswith("tool_result"):
            if role == "assistant" and not draft.is_empty:
                messages.append(draft.message())
                draft = _Draft(role)
            messages.append(_result_message(as_shape(block, _ToolResult, where), toolbox, where))
        elif kind.endswith("tool_use") and role == "assistant":
            call = as_shape(block, _ToolUse, where)
            arguments = call.input if isinstance(call.input, str) else json_text(call.input or {})
            draft.calls.append(call_message(call.id or "", call.name, arguments))
        elif kind == "thinking":
            draft.thoughts.append(text_of(block.get("thinking")))
        elif kind in ("tool_addition", "tool_removal"):
            draft.texts.append(_change_tools(as_shape(block, _ToolChange, where), toolbox))
        elif kind not in _UNSAID:
            draft.texts.append(_block_text(block, toolbox, where))
    return messages if messages and draft.is_empty else [*messages, draft.message()]


def _result_message(result: _ToolResult, toolbox: Toolbox, where: str) -> Message:
    content = result.content
    if isinstance(content, dict) and isinstance(content.get("tool_references"), list):
        content = content["tool_references"]
    blocks = content if isinstance(content, list) else [content]
    text = "\n".join(_block_text(each, toolbox, f"{where}.content[{at}]") for at, each in enumerate(blocks))
    return {
        "role": "tool",
        "content": f"Error: {text}" if result.is_error else text,
        "tool_call_id": result.tool_use_id,
    }


def _block_text(block: object, toolbox: Toolbox, where: str) -> str:
    if isinstance(block, dict) and block.get("type") == "tool_reference":
        name = fields_text(block.get("tool_name"))
        return toolbox.load([name]) if name in toolbox else f"The tool {name} is no longer offered."
    return text_of(block, where)


def _change_tools(change: _ToolChange, toolbox: Toolbox) -> str:
    name = change.tool.name
    if change.type == "tool_removal":
        return toolbox.withdraw([name])
    if change.tool.definition and _declare(change.tool.definition, toolbox):
        name = change.tool.definition.name
    return toolbox.load([name]) if name in toolbox else ""
