"""Hands messages and variables to a template in the form that it reads, which is learnt by trying each form."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from llmsrv.chat.conversation import Message
from llmsrv.chat.marking import unmarked
from llmsrv.chat.samples import AGAIN, ASSISTANT, CALLER, RESULT, SYSTEM, TOOLS, USER
from llmsrv.chat.template import ChatTemplate, TemplateLimitError, helper_time
from llmsrv.chat.variables import EFFORT_NAMES, EFFORTS, Variables, by_nearness, functions_text, implied_variables
from llmsrv.system.errors import RequestError

_AS_PART = "a part of the content"
_REASONING_PLACES = ("reasoning_content", "reasoning", "thinking", _AS_PART)
_ROLES_WITH_PARTS = ((), ("user",), ("user", "assistant"), ("system", "user", "assistant", "tool"))
# A sample takes milliseconds. Those that take far longer share one allowance, so that no template can hold up start-up.
_SLOW_SECONDS, _ALL_SLOW_SECONDS = 0.25, 15.0


@dataclass(frozen=True)
class Form:
    needs_tools: bool = False  # it goes through `tools` even if there are none
    needs_functions: bool = False  # it takes the tools as text
    roles_with_parts: tuple[str, ...] = ()  # their content must be a list of typed parts
    text_arguments: bool = False
    reasoning_place: str = "reasoning_content"


class Renderer:
    """A template with the server's variables. Content is a string, unless it has images. Threads may share it."""

    def __init__(self, template: ChatTemplate, variables: Variables) -> None:
        self.template = template
        self.variables = variables
        self._is_too_slow = False
        self._slow_seconds = 0.0
        self._takes_effort = cache(self._try_effort)
        self.form = Form()
        self._learn_form()

    def render(self, /, messages: list[Message], **options: Any) -> str:
        """Returns the prompt with its markers marked. The options are those of `ChatTemplate.render_marked`."""
        return self._render(messages, self._with_known_efforts(self._completed(options)))

    def probe_marked(self, /, *messages: Message, **options: Any) -> str:
        """Renders a sample, and gives no text if the template refuses it."""
        return self._probe(messages, self._with_known_efforts(self._completed(options)))

    def probe(self, /, *messages: Message, **options: Any) -> str:
        return unmarked(self.probe_marked(*messages, **options))

    def _probe(self, messages: Iterable[Message], variables: Variables) -> str:
        if self._is_too_slow or self._slow_seconds > _ALL_SLOW_SECONDS:
            return ""
        started = helper_time()
        try:
            return self._render(list(messages), variables)
        except TemplateLimitError:
            self._is_too_slow = True  # each further sample would take seconds too
        except RequestError:
            pass
        finally:
            if (seconds := helper_time() - started) > _SLOW_SECONDS:
                self._slow_seconds += seconds
        return ""

    def _render(self, messages: list[Message], variables: Variables) -> str:
        form = self.form
        if form.needs_tools:
            variables = {"tools": []} | variables
        if form.needs_functions:
            variables = {"functions": functions_text(variables.get("tools"))} | variables
        return self.template.render_marked([_in_form(message, form) for message in messages], **variables)

    def _completed(self, options: Variables) -> Variables:
        given = self.variables | options
        return implied_variables(given, self.template.source) | given

    def _with_known_efforts(self, variables: Variables) -> Variables:
        """Puts the nearest level of effort that the template takes in place of one that it refuses."""
        for name in EFFORT_NAMES:
            if (effort := variables.get(name)) in EFFORTS and name in self.template.source:
                taken = (level for level in by_nearness(effort) if self._takes_effort(name, level, self.form))
                variables = variables | {name: next(taken, effort)}
        return variables

    def _try_effort(self, name: str, level: str, form: Form) -> bool:
        """Tells whether the template takes a level. `form` is the present one, and keeps apart the cached answers."""
        others = {key: value for key, value in self._completed({}).items() if key not in EFFORT_NAMES}
        return bool(self._probe([USER], others | {name: level}))

    def _learn_form(self) -> None:
        def shows(*messages: Message) -> bool:
            prompt = self.probe(*messages)
            return all(message["content"] in prompt for message in messages)

        def shows_reasoning() -> bool:
            reasoning = {"reasoning_content": "@reasoning"}
            prompt = self.probe(USER, CALLER | reasoning, RESULT, tools=TOOLS)
            if "@reasoning" not in prompt:
                prompt = self.probe(USER, ASSISTANT | reasoning, AGAIN, preserve_reasoning=True)
            # Some templates print a list of parts as it is.
            return "@reasoning" in prompt and ": '@reasoning" not in prompt and ': "@reasoning' not in prompt

        needs: tuple[dict[str, Any], ...] = ({}, {"needs_tools": True}, {"needs_functions": True})
        plain = [Form(**more, roles_with_parts=roles) for roles in _ROLES_WITH_PARTS for more in needs]
        self._choose(plain, lambda: shows(USER))
        if self.form.roles_with_parts:
            forms = [replace(self.form, roles_with_parts=roles) for roles in _ROLES_WITH_PARTS[1:]]
            self._choose(forms, lambda: shows(USER, ASSISTANT, AGAIN))
            self._choose(forms, lambda: shows(SYSTEM, USER, ASSISTANT, AGAIN))
        forms = [self.form, replace(self.form, text_arguments=True)]
        self._choose(forms, lambda: bool(self.probe(USER, CALLER, RESULT, tools=TOOLS)))
        self._choose([replace(self.form, reasoning_place=place) for place in _REASONING_PLACES], shows_reasoning)

    def _choose(self, forms: list[Form], works: Callable[[], bool]) -> None:
        """Takes the first form that works, or keeps the present one."""
        present = self.form
        for form in forms:
            self.form = form
            if works():
                return
        self.form = present


def _in_form(message: Message, form: Form) -> Message:
    if form.text_arguments and "tool_calls" in message:
        message = message | {"tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
    reasoning = message.get("reasoning_content")
    if reasoning and form.reasoning_place == _AS_PART and message["role"] == "assistant":
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
        return message | {"content": parts}
    if reasoning:
        message = message | {form.reasoning_place: reasoning}
    if message["role"] in form.roles_with_parts and isinstance(message["content"], str):
        return message | {"content": [{"type": "text", "text": message["content"]}]}
    return message


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    if isinstance(function["arguments"], str):
        return call
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
