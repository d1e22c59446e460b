"""Learns which orders of turns a template shows whole and in place, by rendering a small conversation for each."""

from collections.abc import Callable
from dataclasses import dataclass

from llmsrv.chat.conversation import Message
from llmsrv.chat.marking import unmarked
from llmsrv.chat.samples import AGAIN, ASSISTANT, CALL, CALLER, OTHER_CALL, OTHER_RESULT, RESULT, SYSTEM, USER

_LATER_SYSTEM = SYSTEM | {"content": "@later"}
_ANSWER = ASSISTANT | {"content": "@answer"}
_LONE_RESULT = {"role": "tool", "content": "@lone", "tool_call_id": "k9l8m7n6o"}
_REASONED_CALLER = CALLER | {"reasoning_content": "@reasoning"}


@dataclass(frozen=True)
class TurnTraits:
    """A preamble is the text that an assistant writes before its calls."""

    system_role: bool
    system_after_reply: bool  # Mistral shows the system message only while the user has the last word
    later_system_messages: bool
    repeated_roles: bool
    any_first_turn: bool  # the user need not speak first, or at all
    user_after_result: bool
    reply_after_reply: bool  # it can open a new reply right after one
    empty_replies: bool
    several_calls: bool
    lone_results: bool
    preambles: bool
    call_start: str  # what it writes from the place of a reply's text up to the tool's name, if that is always the same
    call_reasoning: bool  # it shows a call's reasoning until the assistant has answered
    old_call_reasoning: bool  # and after that too


def find_turn_traits(render: Callable[..., str]) -> TurnTraits:
    """Probes a template. `render` takes messages and options, and gives a marked prompt, or no text if it fails."""
    plain = render(USER)
    opening = plain.partition(USER["content"])[0]
    unopened = render(USER, add_generation_prompt=False)
    cue = plain.removeprefix(unopened) if unopened and plain.startswith(unopened) else ""

    def whole(*messages: Message) -> str:
        """Gives the prompt if it has the tools as often as usual, and every text and call in order."""
        prompt, place = render(*messages), 0
        for text in (text for message in messages for text in _texts(message)):
            if (place := prompt.find(text, place)) < 0:
                return ""
        return prompt if prompt.count("@tool") == plain.count("@tool") else ""

    def shows(*messages: Message) -> bool:
        return bool(whole(*messages))

    def opens_reply(*messages: Message) -> bool:
        return bool(prompt := whole(*messages)) and prompt.endswith(cue)

    def shows_system(*messages: Message) -> bool:
        return SYSTEM["content"] in render(SYSTEM, *messages)

    def ends_as_a_result(*messages: Message) -> bool:
        usual = whole(USER, CALLER, RESULT).partition(RESULT["content"])[2]
        return bool(prompt := whole(*messages)) and prompt.endswith(usual)

    later_system = whole(USER, ASSISTANT, _LATER_SYSTEM, AGAIN)
    return TurnTraits(
        system_role=shows_system(USER),
        system_after_reply=shows_system(USER, ASSISTANT),
        later_system_messages=bool(later_system)
        and later_system.startswith(opening)
        and opens_reply(SYSTEM, SYSTEM | {"content": "@more"}, USER, ASSISTANT, _LATER_SYSTEM),
        repeated_roles=shows(USER, AGAIN) and shows(USER, ASSISTANT, _ANSWER, AGAIN),
        any_first_turn=shows(ASSISTANT, USER)
        and shows(CALLER, RESULT) == shows(USER, CALLER, RESULT)
        and (opens_reply(SYSTEM) or not shows_system(USER)),
        user_after_result=shows(USER, CALLER, RESULT, AGAIN),
        reply_after_reply=bool(cue) and opens_reply(USER, ASSISTANT),
        empty_replies=_is_same_turn(render(USER, ASSISTANT | {"content": ""}, AGAIN), render(USER, ASSISTANT, AGAIN)),
        several_calls=shows(USER, CALLER | {"tool_calls": [CALL, OTHER_CALL]}, RESULT, OTHER_RESULT),
        lone_results=ends_as_a_result(USER, CALLER, RESULT, _LONE_RESULT)
        and ends_as_a_result(USER, ASSISTANT, _LONE_RESULT)
        and shows(USER, ASSISTANT, _LONE_RESULT, _ANSWER, AGAIN),
        preambles=shows(USER, CALLER | {"content": "@preamble"}, RESULT, ASSISTANT, AGAIN),
        call_start=_call_start(render),
        call_reasoning="@reasoning" in render(USER, _REASONED_CALLER, RESULT, AGAIN),
        old_call_reasoning="@reasoning" in render(USER, _REASONED_CALLER, RESULT, ASSISTANT, AGAIN),
    )


def _texts(message: Message) -> list[str]:
    return [message["content"], *(call["function"]["arguments"]["x"] for call in message.get("tool_calls", ()))]


def _is_same_turn(empty: str, filled: str) -> bool:
    """Tells whether an empty reply is rendered as no more than the frame of one that has text."""
    return bool(empty) and len(empty) < len(filled)


def _call_start(render: Callable[..., str]) -> str:
    name = CALL["function"]["name"]
    other = _REASONED_CALLER | {"tool_calls": [OTHER_CALL]}
    called = render(USER, CALLER, RESULT, ASSISTANT, AGAIN, other, OTHER_RESULT)
    before, _, _ = render(USER, ASSISTANT, AGAIN).partition(ASSISTANT["content"])
    if not before or not called.startswith(before):
        return ""
    start, found, rest = called.removeprefix(before).partition(name)
    # A call that is bare JSON must be the whole reply.
    return start if found and start + name in rest and not unmarked(start).startswith("{") else ""
