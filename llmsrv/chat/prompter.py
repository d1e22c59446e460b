"""Writes a conversation's prompt, with its history and its tools rewritten so that the template loses nothing."""

from functools import cache, partial
from typing import Any

from llmsrv.chat import history
from llmsrv.chat.calls.syntaxes.generic import Generic
from llmsrv.chat.conversation import Conversation, Message, Schema, Tool
from llmsrv.chat.image_marks import ChatImages
from llmsrv.chat.image_parts import shows_image_parts, with_image_parts, with_marks_back
from llmsrv.chat.inline_reasoning import InlineReasoning
from llmsrv.chat.marking import client_text
from llmsrv.chat.pairing import with_paired_results
from llmsrv.chat.preambles import Preambles
from llmsrv.chat.renderer import Renderer
from llmsrv.chat.samples import TOOLS, USER, offer
from llmsrv.chat.template import TemplateLimitError
from llmsrv.chat.tools.schema_traits import SchemaTraits
from llmsrv.chat.tools.shown import shown_tool
from llmsrv.chat.traits import Traits, for_template
from llmsrv.chat.turn_traits import TurnTraits, find_turn_traits
from llmsrv.system.errors import RequestError


class Prompter:
    """Writes one model's prompts, on any thread."""

    def __init__(self, renderer: Renderer, traits: Traits) -> None:
        self._renderer = renderer
        self._syntax = traits.syntax
        self._lists_tools = not isinstance(self._syntax, Generic)
        self._inline_reasoning = InlineReasoning(renderer.template, traits.sample)
        self._schemas = SchemaTraits(self._probe_schema)
        self._shows_images = cache(partial(shows_image_parts, renderer.probe_marked, self._syntax.adapt))
        self.turns = self._turns_with_tools = find_turn_traits(self._probe_turns)
        if self._lists_tools:
            self._turns_with_tools = find_turn_traits(partial(self._probe_turns, tools=TOOLS))

    def prompt(self, conversation: Conversation, *, continued: bool) -> str:
        """Renders the prompt with its markers marked. All that a client wrote passes through `client_text`."""
        try:
            messages = client_text(history.normalized(conversation.messages))
            listed = [tool for tool in conversation.tools if tool.is_listed]
            tools = [Tool(*client_text([tool.name, tool.description, tool.parameters])) for tool in listed]
            variables = client_text(conversation.variables)
            if tools and self._lists_tools:
                variables["tools"] = [for_template(shown_tool(tool, self._schemas), self._syntax) for tool in tools]
        except RecursionError:
            raise RequestError("a tool, a call or a template's variable is nested too deeply; flatten it") from None
        turns = self._turns_with_tools if tools else self.turns
        messages = with_paired_results(
            list(map(self._inline_reasoning.mark, messages)),
            lone_results=turns.lone_results,
            leave_last_open=not conversation.add_generation_prompt,
        )
        opens_reply = conversation.add_generation_prompt and not continued
        if opens_reply and messages[-1]["role"] == "assistant" and not turns.reply_after_reply:
            messages.append({"role": "user", "content": ""})
        preambles = Preambles(turns)
        messages = self._syntax.adapt(_with_calls_fitted(messages, turns, preambles))
        if tools and (instructions := self._syntax.instructions(tools)):
            messages = history.with_system_text(messages, instructions)
        variables |= {"add_generation_prompt": conversation.add_generation_prompt, "continue_final_message": continued}
        messages = _with_roles_fitted(messages, turns)
        if conversation.images:
            return preambles.put_back(self._with_images(messages, variables, conversation.images))
        return preambles.put_back(self._renderer.render(messages, **variables))

    def _with_images(self, messages: list[Message], options: dict[str, Any], images: ChatImages) -> str:
        """Renders images as parts where the template takes them so. The prompt has their marks either way."""
        written = self._renderer.template.marking.mark(images.in_template)
        with_parts, numbers = with_image_parts(messages, images.marks, lambda role: self._shows_images(role, written))
        if numbers:
            rendered = self._renderer.render(with_parts, **options)
            if (prompt := with_marks_back(rendered, written, images.marks, numbers)) is not None:
                return prompt
        return self._renderer.render(messages, **options)

    def _probe_turns(self, *messages: Message, **options: Any) -> str:
        return self._renderer.probe_marked(*self._syntax.adapt(list(messages)), **options)

    def _probe_schema(self, parameters: Schema) -> str:
        """Renders a sample for a request. If that goes over a limit, the request fails, and no answer is kept."""
        try:
            return self._renderer.render([USER], tools=offer(parameters))
        except TemplateLimitError:
            raise
        except RequestError:
            return ""


def _with_calls_fitted(messages: list[Message], turns: TurnTraits, preambles: Preambles) -> list[Message]:
    if not turns.repeated_roles:
        messages = history.joined_runs(messages)
    messages = preambles.moved(messages)
    return messages if turns.several_calls else history.with_single_calls(messages)


def _with_roles_fitted(messages: list[Message], turns: TurnTraits) -> list[Message]:
    if not turns.later_system_messages:
        messages = history.with_one_system_message(messages)
    if not turns.system_role:
        messages = history.with_system_in_user_turn(messages, last=False)
    if not turns.repeated_roles:
        messages = history.joined_runs(messages)
    if not turns.any_first_turn:
        messages = history.with_user_first(messages)
    if not turns.user_after_result:
        messages = history.with_replies_after_results(messages)
    if not turns.empty_replies:
        messages = history.with_spaces_as_empty_replies(messages)
    if turns.system_role and not turns.system_after_reply and messages[-1]["role"] != "user":
        return history.with_system_in_user_turn(messages, last=True)
    return messages
