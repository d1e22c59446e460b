"""Chooses a template's syntax."""

import re
from typing import Any

from llmsrv.chat.calls.syntaxes.base import Syntax
from llmsrv.chat.calls.syntaxes.gemma4 import Gemma4
from llmsrv.chat.calls.syntaxes.generic import Generic
from llmsrv.chat.calls.syntaxes.harmony import Harmony
from llmsrv.chat.calls.syntaxes.hermes import Hermes
from llmsrv.chat.calls.syntaxes.llama3 import Llama3
from llmsrv.chat.calls.syntaxes.mistral import Mistral
from llmsrv.chat.calls.syntaxes.qwen_xml import QwenXml
from llmsrv.chat.conversation import Message
from llmsrv.chat.template import ChatTemplate
from llmsrv.system.errors import RequestError

_SYNTAXES: tuple[Syntax, ...] = (Hermes(), QwenXml(), Llama3(), Mistral(), Gemma4(), Harmony())
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Any"}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "@tool", "parameters": _PARAMETERS}}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "probe", "arguments": {"x": "y"}}}
_MESSAGES: list[Message] = [
    {"role": "user", "content": "@user"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "@result", "name": "probe", "tool_call_id": _CALL["id"]},
]


def find_syntax(template: ChatTemplate, variables: dict[str, Any]) -> Syntax:
    try:
        used = template.render(_MESSAGES, **variables | {"tools": [_TOOL]})
    except RequestError:
        return Generic()
    known = _SYNTAXES if "@tool" in used and "@result" in used else ()
    return next((syntax for syntax in known if re.search(syntax.signature, used)), Generic())
