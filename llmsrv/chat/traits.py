"""Learns how a template writes calls and reasoning."""

from dataclasses import dataclass
from typing import Any

from llmsrv.chat.calls.inference.find import find_syntax
from llmsrv.chat.calls.syntaxes.base import Syntax
from llmsrv.chat.conversation import Tool
from llmsrv.chat.renderer import Renderer
from llmsrv.chat.samples import AGAIN, ASSISTANT, CALLER, RESULT, TOOLS, USER


@dataclass(frozen=True)
class Traits:
    syntax: Syntax
    preserves_reasoning: bool  # it can show the reasoning of turns before the user's last
    sample: str  # a prompt with a call and its reasoning


def for_template(tool: Tool, syntax: Syntax) -> dict[str, Any]:
    parameters = syntax.adapt_parameters(tool.parameters or {"type": "object", "properties": {}})
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def find_traits(renderer: Renderer) -> Traits:
    syntax = find_syntax(renderer)
    reasoning = {"reasoning_content": "@reasoning"}
    earlier = syntax.adapt([USER, ASSISTANT | reasoning, AGAIN])
    return Traits(
        syntax=syntax,
        preserves_reasoning="@reasoning" in renderer.probe(*earlier, enable_thinking=True, preserve_reasoning=True),
        sample=renderer.probe(*syntax.adapt([USER, CALLER | reasoning, RESULT]), tools=TOOLS),
    )
