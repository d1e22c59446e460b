"""A call ends reasoning that the model left open, and a call that it only drafts there stays reasoning."""

import pytest

from llmsrv.chat.conversation import Conversation, Tool
from tests.chat.cases import OSLO, TOOLS, USER, accepts, chat_of, prepare, thought, understood, written
from tests.chat.test_checked_values import UNIQUE, watched

pytestmark = pytest.mark.parametrize("syntax", ["generic", "hermes", "qwen-xml", "gemma4"])
CALL = ("weather", OSLO)


def ends(syntax):
    opener, closer = thought(syntax, "@").split("@")
    return opener + "Hm.\n", closer


@pytest.mark.parametrize("controls", [True, False])
def test_calls_count_unless_an_answer_follows(syntax, controls):
    prepared, (start, closer), call = prepare(syntax, controls), ends(syntax), written(syntax, CALL)
    replies = {
        call: ("", "Hm.", [CALL]),
        f"{call}\n{call}\n": ("", "Hm.", [CALL, CALL]),
        f"{call} Done.": ("Done.", "Hm.", [CALL]),
        call + closer: ("", "Hm.", [CALL]),
        f"{call} Or not.{closer}No.": ("No.", f"Hm.\n{call} Or not.", []),
        call + closer + call: ("", f"Hm.\n{call}", [CALL]),
    }
    for text, expected in replies.items():
        assert understood(prepared, start + text) == expected and accepts(prepared, start + text), text


def test_one_call_is_the_most_if_parallel_calls_are_off(syntax):
    prepared, (start, _) = prepare(syntax, parallel_tool_calls=False), ends(syntax)
    assert accepts(prepared, start + written(syntax, CALL))
    assert not accepts(prepared, start + written(syntax, CALL, CALL))


def test_the_parser_is_not_reasoning_within_a_call(syntax):
    parser, (start, closer), call = prepare(syntax).parser(), ends(syntax), written(syntax, CALL)
    states = []
    for text in (start, call[:20], call[20:], " Or not.", closer):
        parser.feed(text)
        states.append(parser.is_reasoning)
    assert states == [True, False, False, True, False]


def test_inline_reasoning_is_closed_by_a_call(syntax):
    prepared = chat_of(syntax, reasoning_format="none").prepare(Conversation([USER], TOOLS))
    content, _, calls = understood(prepared, ends(syntax)[0] + written(syntax, CALL))
    assert (content.replace("\n", ""), calls) == ("<think>Hm.</think>", [CALL])


def test_such_a_call_is_checked_from_its_own_arguments_on(syntax):
    text = ends(syntax)[0] + written(syntax, ("f", {"a": [1, 1]}))
    (value,) = watched(prepare(syntax, tools=(Tool("f", "", UNIQUE),)), *text)
    assert value.text == '{"a":[1,1]}' and text.index("Hm.") < value.start < text.index("1")
