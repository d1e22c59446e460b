"""Reads the items of the Responses API into messages."""

from typing import Any, Literal

from msgspec import Struct, field

from llmsrv.chat.conversation import Message
from llmsrv.chat.history import paragraphs
from llmsrv.http.api.chats import call_message
from llmsrv.http.api.content import Part, Parts, fields_text, json_text, medium_text, message_text, text_of
from llmsrv.http.api.openai.built_in_tools import BUILT_IN
from llmsrv.http.api.openai.custom_tools import input_as_arguments
from llmsrv.http.api.openai.response_tools import Reference, ResponseTools, Target
from llmsrv.http.body import as_shape

_COMPACTIONS = ("compaction", "compaction_summary", "context_compaction")
_RESULT_FIELDS = ("output", "outputs", "result", "results", "error")
_ENVELOPE = ("type", "id", "call_id", "status", "role", "execution", "caller", "created_by")
_UNREADABLE = "[Earlier turns were compacted here into a form that you cannot read.]"
_FORGOTTEN = "[An earlier message was here, but it is no longer stored.]"


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts
    images: list[Part | str] | None = None


class _Call(Struct):
    name: str
    namespace: str = ""
    arguments: Any = None
    input: str = ""


class _Tools(Struct):
    tools: list[Part] = field(default_factory=list)


class _ToolUpdate(Struct):
    add: list[Part] = field(default_factory=list)
    remove: list[Reference] = field(default_factory=list)
    replace: list[Part] | None = None


def type_of(item: Part) -> str:
    """Gives an item's type, which a message and a reference may leave out."""
    return str(item.get("type") or ("item_reference" if item.get("id") and "role" not in item else "message"))


class ItemReader:
    """Takes items in their order, and makes in `tools` the changes that they hold."""

    def __init__(self, tools: ResponseTools) -> None:
        self._tools = tools
        self._messages: list[Message] = []
        self._has_answered = False
        # A template wants the reasoning, the text and the calls of one turn in one message.
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._calls: list[Message] = []

    def messages(self) -> list[Message]:
        self._end_turn()
        return self._messages

    def read(self, item: Part, where: str) -> None:
        kind = type_of(item)
        call_id = fields_text(item.get("call_id") or item.get("id"))
        if kind == "message":
            message = as_shape(item, _Message, where)
            self._say(message.role, message_text(message.content, message.images, where))
        elif kind == "reasoning":
            self._thoughts.append(text_of(item.get("content")) or text_of(item.get("summary")))
        elif kind in ("function_call", "custom_tool_call"):
            self._read_call(kind, as_shape(item, _Call, where), call_id)
        elif kind.endswith("_call") or kind == "program":
            self._read_built_in_call(kind.removesuffix("_call"), item, call_id, where)
        elif kind == "tool_search_output":
            names = self._tools.declare(as_shape(item, _Tools, where).tools, f"{where}.tools")
            self._add_result(call_id, self._tools.toolbox.load(names) or "No tools were found.")
        elif kind.endswith("_output"):
            self._add_result(call_id, _output_text(kind, item, f"{where}.output"), fields_text(item.get("name")))
        elif kind == "additional_tools":
            self._note("system", self._add_tools(as_shape(item, _Tools, where).tools, f"{where}.tools"))
        elif kind == "configuration_update":
            self._update_tools(as_shape(item.get("tools") or {}, _ToolUpdate, f"{where}.tools"), f"{where}.tools")
        elif kind == "item_reference":  # one that the store could not resolve
            self._note("user", "" if call_id.startswith("rs_") else _FORGOTTEN)
        elif kind in _COMPACTIONS:
            self._note("user", fields_text(_body(item)) or _UNREADABLE)
        elif text := fields_text(_body(item)):
            self._note("user", f"[{kind}]\n{text}")

    def _say(self, role: str, text: str) -> None:
        if role == "assistant":
            self._texts.append(text)
        else:
            self._end_turn()
            self._messages.append({"role": "system" if role == "developer" else role, "content": text})

    def _note(self, role: str, text: str) -> None:
        if text:
            self._say(role, text)

    def _add_result(self, call_id: str, text: str, name: str = "") -> None:
        self._end_turn()
        named = {} if call_id else {"name": name}
        self._messages.append({"role": "tool", "content": text, "tool_call_id": call_id, **named})

    def _end_turn(self) -> None:
        if self._thoughts or self._texts or self._calls:
            said = {"content": paragraphs(*self._texts), "reasoning_content": paragraphs(*self._thoughts)}
            self._messages.append({"role": "assistant", **said, "tool_calls": self._calls})
            self._thoughts, self._texts, self._calls = [], [], []
            self._has_answered = True

    def _read_call(self, kind: str, call: _Call, call_id: str) -> None:
        if kind == "custom_tool_call":
            target, arguments = Target("custom", call.name, call.namespace), input_as_arguments(call.input)
        else:
            target, arguments = Target("function", call.name, call.namespace), _arguments_text(call.arguments)
        self._calls.append(call_message(call_id, self._tools.name_of(target), arguments))

    def _read_built_in_call(self, kind: str, item: Part, call_id: str, where: str) -> None:
        """Reads a call of any other tool. If OpenAI's server ran it, the item holds its result too."""
        if built_in := BUILT_IN.get(kind):
            arguments = item.get(built_in.field)
            if isinstance(arguments, dict) and kind != "tool_search":  # as the model wrote them
                known = built_in.parameters["properties"]
                arguments = {
                    name: value for name, value in arguments.items() if name in known and value not in (None, {})
                }
            self._calls.append(
                call_message(call_id, self._tools.name_of(Target(kind, kind)), _arguments_text(arguments))
            )
            return
        given = {name: value for name, value in _body(item).items() if name not in _RESULT_FIELDS}
        name = Target(kind, fields_text(item.get("name")) or kind, fields_text(item.get("server_label"))).flat_name
        self._calls.append(call_message(call_id, name, _arguments_text(item.get("arguments", given))))
        if kind == "image_generation" and item.get("result"):
            result = medium_text("image", str(item["result"]), f"{where}.result")
        else:
            result = fields_text([item.get(name) for name in _RESULT_FIELDS], where)
        if result or not item.get("call_id"):
            self._add_result(call_id, result or fields_text(item.get("status")))

    def _add_tools(self, given: list[Part], where: str) -> str:
        names = self._tools.declare(given, where)
        if self._has_answered or self._thoughts or self._texts or self._calls:
            return self._tools.toolbox.load(names)
        self._tools.toolbox.list_first(names)  # no reply has been cached under another list
        return ""

    def _update_tools(self, update: _ToolUpdate, where: str) -> None:
        tools, entries = self._tools, update.add if update.replace is None else update.replace
        references = [as_shape(each["reference"], Reference, where) for each in entries if "reference" in each]
        added = tools.declare([each.get("definition", each) for each in entries if "reference" not in each], where)
        notes = [tools.toolbox.load(added)]
        for reference in references:
            added += (found := tools.find(reference))
            notes.append(tools.toolbox.load(found))
        notes += [tools.toolbox.withdraw(tools.find(reference)) for reference in update.remove]
        if update.replace is not None:
            notes.append(tools.toolbox.withdraw(sorted(tools.toolbox.callable.difference(added))))
        self._note("system", "\n".join(filter(None, notes)))


def _body(item: Part) -> Part:
    return {name: value for name, value in item.items() if name not in _ENVELOPE and not name.startswith("internal_")}


def _arguments_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json_text(arguments or {})


def _output_text(kind: str, item: Part, where: str) -> str:
    output = item.get("output")
    if kind in ("function_call_output", "custom_tool_call_output") or isinstance(output, str):
        text = text_of(output, where)
    else:
        text = fields_text(_body(item) if output is None else output, where)
    return f"Error: {text}" if item.get("status") == "failed" else text
