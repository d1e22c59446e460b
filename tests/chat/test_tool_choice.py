"""`tool_choice` limits the reply, and never changes the prompt."""

import pytest

from tests.chat.cases import OSLO, SIGNATURES, accepts, prepare, said, thought, understood, written
from tests.chat.corpus import source_of, whole_corpus
from tests.chat.speakers import SHORT, Speaker

every_syntax = pytest.mark.parametrize("syntax", SIGNATURES)
ONLY_WRITE = frozenset({"write"})


@every_syntax
@pytest.mark.parametrize("thinking", [True, False])
def test_the_prompt_is_the_same_under_every_choice(syntax, thinking):
    choices = [{"tool_choice": "none"}, {"tool_choice": "required"}, {"named_tool": "write"}]
    choices += [{}, {"allowed_tools": ONLY_WRITE}, {"allowed_tools": frozenset()}]
    assert len({prepare(syntax, variables={"enable_thinking": thinking}, **each).prompt for each in choices}) == 1


@every_syntax
def test_only_allowed_tools_can_be_called(syntax):
    prepared = prepare(syntax, allowed_tools=ONLY_WRITE, tool_choice="required")
    assert accepts(prepared, written(syntax, ("write", {"text": "a"})))
    assert not accepts(prepared, written(syntax, ("weather", OSLO)))


@every_syntax
@pytest.mark.parametrize("controls", [True, False])
@pytest.mark.parametrize("choice", [{"tool_choice": "none"}, {"allowed_tools": frozenset()}])
def test_a_reply_that_may_not_call_is_text(syntax, controls, choice):
    prepared, text = prepare(syntax, controls, **choice), 'Use <b> or {"name": "Al"}.'
    answer = thought(syntax, "Hm.") + said(syntax, text)
    assert accepts(prepared, answer) and understood(prepared, answer) == (text, "Hm.", [])
    call = written(syntax, ("weather", OSLO))
    assert not accepts(prepared, call) and not accepts(prepared, thought(syntax, "Hm.") + call)
    assert syntax == "gpt-oss" or not accepts(prepared, f"Now: {call}")


@pytest.mark.slow
@whole_corpus
def test_no_published_template_can_call_under_none(name):
    speaker = Speaker(source_of(name), controls=True)
    prepared = speaker.prepare(tool_choice="none")
    text = speaker.said({"role": "assistant", "content": "It rains.", "reasoning_content": "Hm."})
    assert speaker.accepts(prepared, text) and speaker.heard(prepared, text)[0] == "It rains.", text
    assert not speaker.accepts(prepared, speaker.calling(SHORT))
