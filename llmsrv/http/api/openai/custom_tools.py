"""OpenAI's custom tools take free text. A model sees each as a function whose one argument is that text."""

import json
import re
from typing import Literal

from msgspec import Struct

from llmsrv.chat.conversation import Tool
from llmsrv.chat.history import paragraphs
from llmsrv.grammar.schema.lark_strings import LARK_KEYWORD
from llmsrv.http.api.content import json_text
from llmsrv.http.api.fields import Schema
from llmsrv.system.errors import RequestError

_HEAD = re.compile(r'[^:]*:\s*"')
_HIGH = r"\\u[dD][89abAB]\w\w"
# Half of a surrogate pair waits for what follows it.
_WHOLE_CHARACTERS = re.compile(
    rf'(?:[^"\\]++|\\[^u]|{_HIGH}\\u[dD][c-fC-F]\w\w|{_HIGH}(?=[^\\]|\\[^u]|\\u\w{{4}})|(?!{_HIGH})\\u\w{{4}})*+'
)
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Grammar(Struct):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class InputFormat(_Grammar):
    """A custom tool's format. Chat completions put its grammar in `grammar`, and Responses beside the type."""

    type: Literal["text", "grammar"] = "text"
    grammar: _Grammar | None = None


def custom_tool(name: str, description: str, shape: InputFormat | None) -> Tool:
    # Descriptions often say not to wrap the text in JSON, which a call here may have to.
    shown = _taking({"description": "The whole text for the tool, exactly as the tool is to read it."})
    if shape is None or shape.type == "text":
        return Tool(name, description, shown)
    grammar = shape.grammar or shape
    if grammar.syntax is None or not grammar.definition:
        raise RequestError(f"the grammar of tool `{name[:100]}` needs a `syntax` and a `definition`; add them")
    if grammar.syntax == "regex":
        rule, held = "match this regular expression", {"pattern": _anchored(grammar.definition)}
    else:
        rule, held = "follow this Lark grammar", {LARK_KEYWORD: grammar.definition}
    description = paragraphs(description, f"`input` must {rule}:\n{grammar.definition.strip()}")
    return Tool(name, description, shown, enforced=_taking(held))


def _taking(text: Schema) -> Schema:
    return {"type": "object", "properties": {"input": {"type": "string", **text}}, "required": ["input"]}


def _anchored(pattern: str) -> str:
    """Makes a pattern for the whole text. Flags stay within its group, where they cannot loosen the anchors."""
    flags = re.match(r"\(\?([a-zA-Z]+)\)", pattern)
    bare = pattern[flags.end() if flags else 0 :].removeprefix("^")
    if bare.endswith("$") and not bare.endswith("\\$"):
        bare = bare[:-1]
    return f"^(?{flags[1] if flags else ''}:{bare})$"


def input_as_arguments(text: str) -> str:
    return json_text({"input": text})


class InputReader:
    """Takes the text out of a call's arguments as they arrive. However they are cut, the pieces add up to the same."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_begun = False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not self._has_begun:
            if not (head := _HEAD.match(self._unread)):
                return ""
            self._unread, self._has_begun = self._unread[head.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        return _SURROGATE.sub("\ufffd", json.loads(f'"{whole[0]}"', strict=False))
