"""Learns what a template can do by rendering a few small conversations."""

from dataclasses import dataclass
from typing import Any

from llmsrv.chat.calls.inference.find import find_syntax
from llmsrv.chat.calls.syntaxes.base import Syntax
from llmsrv.chat.calls.syntaxes.generic import Generic
from llmsrv.chat.conversation import Message, Tool
from llmsrv.chat.template import ChatTemplate
from llmsrv.system.errors import RequestError

_TOOL = Tool("probe", "@tool", {"type": "object", "properties": {"x": {"type": "string", "description": "Any"}}})
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "probe", "arguments": {"x": "y"}}}
_SYSTEM = {"role": "system", "content": "@system"}
_USER = {"role": "user", "content": "@user"}
_ASSISTANT = {"role": "assistant", "content": "@assistant"}
_CALLER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "@result", "name": "probe", "tool_call_id": _CALL["id"]}


@dataclass(frozen=True)
class Traits:
    syntax: Syntax
    system_role: bool
    system_after_reply: bool  # Mistral shows the system message only while the user has the last word
    later_system_messages: bool
    repeated_roles: bool
    loose_turns: bool  # the assistant may speak first, and the user right after a result
    reasons: bool
    keeps_reasoning: bool
    sample: str  # a prompt with a call and its reasoning


def for_template(tool: Tool, syntax: Syntax) -> dict[str, Any]:
    parameters = syntax.adapt_parameters(tool.parameters or {"type": "object", "properties": {}})
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def find_traits(template: ChatTemplate, variables: dict[str, Any]) -> Traits:
    def render(*messages: Message, **more: Any) -> str:
        try:
            return template.render(list(messages), **variables | more)
        except RequestError:
            return ""

    def shows(*messages: Message) -> bool:
        prompt = render(*messages)
        return all(message["content"] in prompt for message in messages)

    syntax = find_syntax(template, variables)
    tools = [for_template(_TOOL, syntax)]
    reasoned = syntax.adapt([_USER, _CALLER | {"reasoning_content": "@reasoning"}, _RESULT])
    sample = render(*reasoned, tools=tools)
    return Traits(
        syntax=syntax,
        system_role=shows(_SYSTEM, _USER),
        system_after_reply=shows(_SYSTEM, _USER, _ASSISTANT),
        later_system_messages=shows(_SYSTEM, _USER, _ASSISTANT, _SYSTEM | {"content": "@later"}, _USER),
        repeated_roles=shows(_USER, _USER | {"content": "@again"}),
        loose_turns=shows(_ASSISTANT, _USER) and (isinstance(syntax, Generic) or shows(_USER, _CALLER, _RESULT, _USER)),
        reasons=syntax.thoughts.closer in template.source,
        keeps_reasoning="@reasoning" in sample,
        sample=sample,
    )
