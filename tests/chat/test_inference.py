"""A template's call format is inferred from what it writes, and is accepted only if that parses back."""

import random
import re
from functools import cache

import pytest

from llmsrv.chat import renderer
from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import Conversation, Tool
from tests.chat.cases import USER, allows, called, compiled, follows, parse
from tests.chat.made_templates import JSON, MADE, each_argument, each_call, template
from tests.chat.speakers import SHORT, TOOLS, Speaker, check_calls, check_reasoning

every_class = pytest.mark.parametrize("name", MADE)
both_vocabularies = pytest.mark.parametrize("controls", [True, False])


@cache
def speaker_of(name, controls):
    return Speaker(MADE[name][1], controls=controls)


@every_class
@both_vocabularies
def test_what_a_template_writes_parses_back_and_passes_the_grammar(name, controls):
    speaker = speaker_of(name, controls)
    assert speaker.chat.format_name == MADE[name][0]
    check_calls(speaker)
    if MADE[name][0] not in ("functionary", "lfm2"):
        check_reasoning(speaker)


@every_class
def test_a_damaged_reply_parses_the_same_however_it_is_cut(name):
    speaker, chance = speaker_of(name, True), random.Random(0)
    prepared, whole = speaker.prepare(), speaker.calling(SHORT, SHORT, content="So.", reasoning_content="Hm.")
    for _ in range(40):
        start, end, place = (chance.randrange(len(whole)) for _ in range(3))
        text = whole[:place] + whole[start:end] + whole[place + chance.randrange(12) :]
        assert parse(prepared, text) == parse(prepared, *text), text


@pytest.mark.slow
@every_class
def test_whatever_a_forced_grammar_allows_is_one_call(name):
    speaker, chance = speaker_of(name, True), random.Random(0)
    prepared = speaker.prepare(named_tool="edit", variables={"enable_thinking": False})
    weights = [50 if len(piece) > 1 or piece in b"\"']})<>/," else 1 for piece in speaker.pieces]
    for _ in range(6):
        gate, tokens = speaker.gate(prepared), []
        while not allows(gate, speaker.eos) and len(tokens) < 600:
            allowed = [token for token in range(speaker.eos) if allows(gate, token)]
            tokens += chance.choices(allowed, [weights[token] for token in allowed])
            assert follows(gate, tokens[-1:])
        text = b"".join(speaker.pieces[token] for token in tokens).decode(errors="replace")
        if len(tokens) < 600:
            content, _, [(tool, arguments)] = speaker.heard(prepared, text)
            assert (content, tool) == ("", "edit") and isinstance(arguments["path"], str), text


@pytest.mark.parametrize(
    "calls",
    [
        each_call("{{ name }}" + JSON),
        each_call("<use>{{ name }}" + each_argument(" {{ key }}={{ value }}") + "</use>"),
        each_call("<use>{{ name }}" + each_argument("<k>{{ key }}</k><v>{{ value | e }}</v>") + "</use>"),
        each_call("<use>{{ name }}" + each_argument("<k>{{ key }}</k><v>{{ value | trim }}</v>") + "</use>"),
        each_call("<use>" + JSON + "</use>"),
        each_call("<use>{{ 'x' * 5000 }} {{ name }}" + JSON + "</use>"),
        each_call("<use>{{ '{' * 100000 }}{{ name }}" + JSON + "</use>"),
    ],
)
def test_a_format_that_does_not_parse_back_gives_way_to_the_generic_one(calls):
    chat = Chat(compiled(template(calls)), {})
    assert chat.format_name == "generic"
    assert parse(chat.prepare(Conversation([USER])), "<|mull|>Hm.<|/mull|>Yes.") == ("Yes.", "Hm.", [])


def test_a_slow_template_is_not_probed_to_the_end(monkeypatch):
    slow, calls = compiled(MADE["Python"][1] + " "), []
    clock = iter(range(0, 10**6, 4))
    monkeypatch.setattr(renderer, "helper_time", lambda: next(clock))
    monkeypatch.setattr(slow, "render_marked", lambda *messages, **options: calls.append(messages) or "")
    assert Chat(slow, {}).format_name == "generic" and len(calls) < 6


def test_the_system_message_lists_the_tools_that_a_template_leaves_out():
    prompt = speaker_of("calls but no tools", False).prepare().prompt
    assert all(tool.description in prompt for tool in TOOLS) and '<run>tool_name<with>{"parameter"' in prompt


def test_a_wrapper_within_an_answer_is_text():
    speaker = speaker_of("an indented list with ids", False)
    assert speaker.heard(speaker.prepare(), "<say>Use </say> last.</say>") == ("Use </say> last.", "", [])


def test_an_opener_that_is_plain_text_may_be_in_an_answer():
    speaker = speaker_of("parts for recipients", False)
    prepared, text = speaker.prepare(), "all\n>>> print(1)\n>>>edit_all\n{}"
    assert speaker.heard(prepared, text) == (">>> print(1)", "", [("edit_all", {})]) and speaker.accepts(prepared, text)


def test_only_the_closer_of_an_answer_may_end_the_reply():
    speaker = speaker_of("an indented list with ids", True)
    prepared = speaker.prepare()
    assert [speaker.pieces[token] for token in prepared.visible_ids - prepared.not_end_ids] == [b"</say>"]


def test_a_tag_that_gives_the_type_settles_it():
    speaker = speaker_of("tags that give the type", False)
    tools = (Tool("f", "", {"properties": {"a": {"type": ["string", "integer"]}}}),)
    for value in ("12", 12):
        assert speaker.heard(speaker.prepare(tools=tools), speaker.calling(("f", {"a": value})))[2] == [
            ("f", {"a": value})
        ]


@pytest.mark.parametrize(
    "calls, expected",
    [
        ("[RUN]{{ name }}{{ raise_exception('No') if c.id | length != 9 }}" + JSON, r"\[RUN\]edit{"),
        ("<run>{{ c.id }}<with>" + JSON + "</run>", r"<run>functions\.edit:0<with>"),
    ],
)
def test_ids_get_the_form_that_the_template_needs(calls, expected):
    chat = Chat(compiled(template(each_call(calls))), {})
    messages = [USER, called(SHORT), {"role": "tool", "tool_call_id": "call_0", "content": "Done"}]
    assert chat.format_name == "named-json" and re.search(expected, chat.prepare(Conversation(messages, TOOLS)).prompt)
