"""Renders a model's Jinja chat template as transformers does."""

import json
import secrets
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from llmsrv.chat.conversation import Message
from llmsrv.chat.marking import FindMarkers, Marking, own, printed, unmarked, with_brackets_restored
from llmsrv.chat.sandbox import Sandbox, measured, render_within_limits
from llmsrv.system.errors import RequestError, StartupError

CHATML_END = "<|im_end|>"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_LONGEST_ERROR = 500
_ROLES = {role: own(role) for role in ("system", "user", "assistant", "tool", "function")}


class ChatTemplate:
    """A compiled template, which threads may share. A source of None stands for ChatML."""

    def __init__(
        self, source: str | None, *, bos_token: str, eos_token: str, find_markers: FindMarkers = lambda text: ()
    ) -> None:
        # Windows editors add a byte order mark and carriage returns, which would end up in the prompt.
        self.source = CHATML if source is None else source.removeprefix("\ufeff").replace("\r\n", "\n")
        self.marking = Marking(find_markers)
        defaults = {"bos_token": bos_token, "eos_token": eos_token, "tools": None, "documents": None}
        self._defaults: dict[str, Any] = self.marking.mark_value(defaults)
        try:
            self._template = _environment().load(self.source, self.marking)
        except Exception as error:  # deep nesting fails in Python's compiler, not in Jinja's
            place = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise StartupError(
                f"the chat template does not compile{place} ({_one_line(error)}); "
                "correct it, or give another with --chat-template-file"
            ) from error

    def markers_in(self, text: str) -> set[str]:
        return {text[start:end] for start, end in self.marking.spans(text)}

    def render(self, /, messages: list[Message], **options: Any) -> str:
        """Returns the prompt as plain text."""
        return unmarked(self.render_marked(messages, **options))

    def render_marked(
        self,
        /,
        messages: list[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """Returns the prompt with the template's own markers marked.

        With `continue_final_message`, the prompt stops within the last message, and no new turn is opened.
        """
        if not continue_final_message:
            return self._render(messages, add_generation_prompt, variables)
        # A mark shows where the text ends, whatever the template does to it. The space after it shows trimming.
        mark = f"end{secrets.token_hex(8)}"
        prompt, found, rest = self._render(_with_ending(messages, mark + " "), False, variables).rpartition(mark)
        if not found:
            raise RequestError("the chat template leaves the last message out, so it cannot be continued")
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _render(self, messages: list[Message], add_generation_prompt: bool, variables: dict[str, Any]) -> str:
        given = {"messages": list(map(_with_own_role, messages)), "add_generation_prompt": add_generation_prompt}
        try:
            return render_within_limits(self._template, self._defaults | variables | given)
        except Exception as error:  # a template is a program run on the request's data, and can fail in any way
            raise RequestError(f"the chat template refused these messages: {_one_line(error)}") from error


def _with_own_role(message: Message) -> Message:
    """Lets the template build a marker from the role, which a client can only choose and not write."""
    return message | {"role": _ROLES[message["role"]]} if message.get("role") in _ROLES else message


def _with_ending(messages: list[Message], ending: str) -> list[Message]:
    match messages:
        case [*earlier, {"content": str(text)} as last]:
            return [*earlier, last | {"content": text + ending}]
        case [*earlier, {"content": [*parts, {"text": str(text)} as part]} as last]:
            return [*earlier, last | {"content": [*parts, part | {"text": text + ending}]}]
    raise RequestError("the last message does not end in text, so it cannot be continued")


def _one_line(error: Exception) -> str:
    return " ".join(unmarked(str(error))[:_LONGEST_ERROR].split()) or type(error).__name__


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training; here it only passes them through."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _environment() -> Sandbox:
    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.filters["string"] = lambda value: value if isinstance(value, str) else printed(value)
    functions: dict[str, Callable[[str], str]] = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    environment.globals.update(functions)
    return environment


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    # A layout can multiply the length, so then it is counted as it grows.
    plain = indent is None and separators is None
    text = encoder.encode(value) if plain else "".join(measured(encoder.iterencode(value)))
    return with_brackets_restored(text) if ensure_ascii else text


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(layout: str) -> str:
    return datetime.now().strftime(layout)
