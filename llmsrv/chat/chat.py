"""Turns a conversation into its prompt, its grammar and the parser of its reply."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from llmsrv.chat import history
from llmsrv.chat.calls.enforcement import enforce
from llmsrv.chat.calls.plan import Opening, Plan
from llmsrv.chat.calls.reply import ReplyParser
from llmsrv.chat.calls.syntaxes.generic import Generic
from llmsrv.chat.conversation import Conversation, Message, Prepared, ReasoningFormat, Schema, Tool
from llmsrv.chat.inline_reasoning import InlineReasoning
from llmsrv.chat.marking import as_prompt, client_text, unmarked
from llmsrv.chat.reasoning_watch import ParserWatch
from llmsrv.chat.template import CHATML, CHATML_END, ChatTemplate
from llmsrv.chat.traits import find_traits, for_template
from llmsrv.system.errors import RequestError, StartupError

_RESERVED = frozenset({"messages", "tools", "add_generation_prompt", "continue_final_message"})
_WAYS_TO_MORE_PROPERTIES = frozenset(
    {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}
    | {"if", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
)


class Chat:
    """Prepares one model's chats, on any thread. `special_tokens` maps the text of each control token to its id."""

    def __init__(
        self,
        template: ChatTemplate,
        special_tokens: Mapping[str, int],
        *,
        reasoning_format: ReasoningFormat = "auto",
        thinking: bool = True,
        variables: dict[str, Any] | None = None,
    ) -> None:
        self._template = template
        self._special_tokens = special_tokens
        self._reasoning_format = reasoning_format
        self._variables = {"enable_thinking": thinking} | template.marking.mark_value(variables or {})
        if reserved := self._variables.keys() & _RESERVED:
            raise StartupError(f"--chat-template-kwargs cannot set {', '.join(sorted(reserved))}; leave it out")
        if not isinstance(self._variables["enable_thinking"], bool):
            raise StartupError("enable_thinking in --chat-template-kwargs must be true or false, with no quotes")
        self._traits = find_traits(template, self._variables)
        self._syntax = self._traits.syntax
        self._inline_reasoning = InlineReasoning(template, self._traits.sample)

    @property
    def format_name(self) -> str:
        return self._syntax.name

    @property
    def capabilities(self) -> dict[str, bool]:
        """Says what the template does by itself. Tools and system messages work without it too."""
        native = not isinstance(self._syntax, Generic)
        return {
            "supports_tools": native,
            "supports_tool_calls": native,
            "supports_parallel_tool_calls": native and self._syntax.parallel,
            "supports_object_arguments": native,
            "supports_system_role": self._traits.system_role,
            "supports_preserve_reasoning": self._traits.keeps_reasoning,
            "supports_string_content": True,
            "supports_typed_content": False,
        }

    def prepare(self, conversation: Conversation) -> Prepared:
        _check(conversation)
        syntax, last = self._syntax, conversation.messages[-1]
        named = conversation.named_tool
        must_call = named is not None or conversation.tool_choice == "required"
        offered = conversation.tools if must_call or conversation.tool_choice == "auto" else ()
        continued = last["role"] == "assistant" and not last.get("tool_calls")
        repeated = (last.get("content") or "") if continued else ""
        if repeated and (must_call or conversation.schema is not None):
            raise RequestError("a final assistant message cannot be continued under a schema or a forced tool call")
        thinking = bool((self._variables | conversation.variables)["enable_thinking"])
        rendered = self._render(conversation, offered, continued=continued)
        prompt = unmarked(rendered)
        if repeated:
            opening = Opening.CONTINUING
            # Where the template trims the text, the model writes that space again.
            repeated = repeated if prompt[-1:].isspace() else repeated.rstrip()
        else:
            opened, opening = syntax.open_reply(prompt, thinking=thinking, has_tools=bool(offered))
            rendered += self._template.marking.mark(opened[len(prompt) :])
        prompt, markers = as_prompt(rendered)
        plan = Plan(
            tools={tool.name: _arguments_schema(tool) for tool in _callable(conversation)},
            must_call=must_call,
            parallel=conversation.parallel_tool_calls and syntax.parallel and named is None,
            schema=None if must_call else conversation.schema,
            opening=opening,
            may_think=thinking and self._traits.reasons,
            reasoning_format=self._reasoning_format,
        )
        plan, grammar, watch = enforce(syntax, plan, self._special_tokens)
        return Prepared(
            prompt=prompt,
            markers=markers,
            grammar=grammar,
            watch=watch,
            visible_ids=self._ids(syntax.opener, syntax.thoughts.opener, syntax.thoughts.closer, *syntax.markers),
            not_end_ids=self._ids(*syntax.not_ends),
            stop=(CHATML_END,) if self._template.source == CHATML and CHATML_END not in self._special_tokens else (),
            repeated=repeated,
            parser=partial(ReplyParser, syntax.read, plan, syntax.id_length),
            reasoning_watch=lambda: ParserWatch(ReplyParser(syntax.read, replace(plan, reasoning_format="auto"), 0)),
            reasoning_end=syntax.reasoning_end,
            inline_reasoning=self._reasoning_format in ("none", "deepseek-legacy"),
        )

    def _render(self, conversation: Conversation, offered: tuple[Tool, ...], *, continued: bool) -> str:
        """Renders the prompt with its markers marked. All that a client wrote passes through `client_text`."""
        try:
            messages = client_text(history.normalized(conversation.messages))
            tools = tuple(Tool(*client_text([tool.name, tool.description, tool.parameters])) for tool in offered)
            variables = self._variables | client_text(conversation.variables)
        except RecursionError:
            raise RequestError("a tool, a call or a template's variable is nested too deeply; flatten it") from None
        if tools and not isinstance(self._syntax, Generic):
            variables["tools"] = [for_template(tool, self._syntax) for tool in tools]
        return self._template.render_marked(
            self._adapted(list(map(self._inline_reasoning.mark, messages)), tools),
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=continued,
            **variables,
        )

    def _ids(self, *markers: str) -> frozenset[int]:
        return frozenset(self._special_tokens[marker] for marker in markers if marker in self._special_tokens)

    def _adapted(self, messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
        traits = self._traits
        messages = self._syntax.adapt(messages)
        if tools and isinstance(self._syntax, Generic):
            messages = history.with_system_text(messages, self._syntax.instructions(tools))
        if not traits.later_system_messages:
            messages = history.with_one_system_message(messages)
        if not traits.repeated_roles:
            messages = history.joined_runs(messages)
        if not traits.loose_turns:
            messages = history.with_missing_turns(messages, after_system=traits.system_role)
        if not traits.system_role:
            return history.with_system_in_user_turn(messages, last=False)
        if not traits.system_after_reply and messages[-1]["role"] != "user":
            return history.with_system_in_user_turn(messages, last=True)
        return messages


def _check(conversation: Conversation) -> None:
    messages, names = conversation.messages, Counter(tool.name for tool in conversation.tools)
    if not messages:
        raise RequestError("`messages` is empty; send at least one")
    if [message["role"] for message in messages[-2:]] == ["assistant", "assistant"]:
        raise RequestError("`messages` ends with two assistant messages; only one can be continued")
    if messages[-1].get("tool_calls") and conversation.add_generation_prompt:
        raise RequestError("`messages` ends with tool calls; add their results")
    if reserved := conversation.variables.keys() & _RESERVED:
        raise RequestError(f"`chat_template_kwargs` cannot set {', '.join(sorted(reserved))}; leave it out")
    if not isinstance(conversation.variables.get("enable_thinking", True), bool):
        raise RequestError("`chat_template_kwargs.enable_thinking` must be true or false, with no quotes")
    for name, count in names.items():
        if count > 1:
            raise RequestError(f"`tools` has {count} tools named `{name}`; give each its own name")
        if not name or not name.isprintable() or set(name) & set(" <>{}"):
            raise RequestError(f"`tools` has a tool named {name!r}; a name needs letters, and no spaces or brackets")
    if conversation.named_tool is not None and conversation.named_tool not in names:
        raise RequestError(f"`tool_choice` names `{conversation.named_tool}`, which is not in `tools`")
    if conversation.tool_choice == "required" and not names:
        raise RequestError("`tool_choice` requires a tool call, but there are no `tools`")


def _callable(conversation: Conversation) -> list[Tool]:
    if conversation.named_tool is not None:
        return [tool for tool in conversation.tools if tool.name == conversation.named_tool]
    if conversation.tool_choice == "none":
        return []
    allowed = conversation.allowed_tools
    return [tool for tool in conversation.tools if allowed is None or tool.name in allowed]


def _arguments_schema(tool: Tool) -> Schema:
    """Gives the schema of a tool's arguments. A function that lists its parameters takes no others."""
    schema: Schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or schema.keys() & _WAYS_TO_MORE_PROPERTIES:
        return schema
    return schema | {"additionalProperties": False} if all(str(name) in listed for name in required) else schema
