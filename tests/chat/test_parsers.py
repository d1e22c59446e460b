import json
import time
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmsrv.chat.calls.reply import HELD_ARGUMENTS
from llmsrv.chat.conversation import CallArguments, CallStart, Content, Conversation, Tool
from tests.chat.cases import (
    CONTROLS,
    FILE,
    OSLO,
    SIGNATURES,
    SINGLE,
    TOOLS,
    USER,
    chat_of,
    parse,
    prepare,
    said,
    thought,
    understood,
    written,
)

every_format = pytest.mark.parametrize("syntax", SIGNATURES)
seeded = settings(max_examples=30, derandomize=True, database=None, deadline=None)
LONG = {"text": "A line of text.\n" * 40}


@every_format
def test_reasoning_then_a_call(syntax):
    assert chat_of(syntax).format_name == syntax
    for call in (("weather", OSLO), ("write", FILE), ("write", LONG), ("weather_now", {})):
        assert understood(prepare(syntax), thought(syntax, "Hm.") + written(syntax, call)) == ("", "Hm.", [call])


@every_format
@pytest.mark.parametrize("tools", [(), TOOLS])
def test_plain_answers_are_unchanged(syntax, tools):
    for text in ("", " a < b\n\n", '{"name": "Al", "age": 3}', "<thinking> [TOOL <tool_"):
        assert understood(prepare(syntax, tools=tools), said(syntax, text)) == (text, "", [])


def test_plain_text_is_not_held_back():
    parser = prepare("hermes", tools=()).parser()
    assert [parser.feed(text) for text in ("Hi ", "<", "tool_call>")] == [
        [Content(text)] for text in ("Hi ", "<", "tool_call>")
    ]


@pytest.mark.parametrize("syntax", [syntax for syntax in SIGNATURES if syntax not in SINGLE])
def test_text_and_parallel_calls(syntax):
    calls = [("weather", OSLO), ("write", FILE)]
    text = "Let me see.\n" + written(syntax, *calls) + "\n"
    assert understood(prepare(syntax), text) == ("Let me see.", "", calls)
    assert understood(prepare(syntax, parallel_tool_calls=False), text)[2] == calls[:1]
    parser = prepare(syntax).parser()
    starts = [delta for delta in parser.feed(text) if isinstance(delta, CallStart)]
    assert [start.index for start in starts] == [0, 1] and starts[0].id != starts[1].id


@every_format
def test_a_call_within_reasoning_is_reasoning(syntax):
    inner = written(syntax, ("weather", OSLO))
    assert understood(prepare(syntax), thought(syntax, inner) + said(syntax, "No.")) == ("No.", inner, [])


@every_format
def test_long_arguments_stream(syntax):
    parser, text = prepare(syntax).parser(), written(syntax, ("write", LONG))
    deltas = [delta for character in text[:-100] for delta in parser.feed(character)]
    assert isinstance(deltas[0], CallStart) and all(isinstance(delta, CallArguments) for delta in deltas[1:])
    assert len(deltas) > 200 and parser.finish() == []
    assert json.dumps(LONG, separators=(",", ":")).startswith("".join(delta.text for delta in deltas[1:]))


@every_format
def test_a_short_call_cut_anywhere_is_text_or_whole(syntax):
    prepared, text = prepare(syntax), written(syntax, ("write", FILE))
    assert len(json.dumps(FILE)) < HELD_ARGUMENTS
    for end in range(len(text)):
        content, _, calls = understood(prepared, text[:end])
        is_header = text.startswith("<|channel|>") and "<|message|>" not in text[:end]  # which is no one's text
        assert (content, calls) in (("", [("write", FILE)]), (text[:end], [])) or (
            is_header and (content, calls) == ("", [])
        )


@every_format
def test_an_unknown_tool_is_text(syntax):
    text = written(syntax, ("launch", OSLO))
    assert understood(prepare(syntax), text) == (text, "", [])


@pytest.mark.parametrize(
    "body",
    ['{"name": "write"}', '{"arguments": {}}', '{"name": "write", "arguments": [1]}', "oops"]
    + [f'{{"name": "write", "arguments": {{"a": {value}}}}}' for value in ("01", "NaN", '"\\q"', "1,", "[" * 150)],
)
def test_broken_json_is_text_and_later_calls_still_count(body):
    broken = f"<tool_call>{body}</tool_call>"
    assert understood(prepare("hermes"), broken + written("hermes", ("weather", OSLO))) == (
        broken,
        "",
        [("weather", OSLO)],
    )


@pytest.mark.parametrize(
    "syntax, text",
    [
        ("hermes", '<tool_call>{"arguments": {"text": "a\n\\u0062"}, "name": "write"}'),
        ("llama3", '<|python_tag|>{"type": "function", "name": "write", "parameters": {"text": "a\\nb"}}'),
        ("qwen-xml", "<tool_call><function=write><parameter=text>a\nb</parameter></function>"),
        ("gemma4", '<|tool_call>call:write{ <|"|>text<|"|>: <|"|>a\nb<|"|> }'),
        ("gpt-oss", ' to=functions.write<|channel|>commentary json<|message|>{"text": "a\\nb"}'),
    ],
)
def test_other_spellings(syntax, text):
    assert understood(prepare(syntax), text) == ("", "", [("write", {"text": "a\nb"})])


@pytest.mark.parametrize(
    "kind, text, value",
    [
        ("string", "12", "12"),
        ("string", '{"a": 1}', '{"a": 1}'),
        ("string", "", ""),
        ("integer", "12", 12),
        ("integer", "many", "many"),
        ("number", "NaN", "NaN"),
        ("boolean", "False", False),
        (["string", "null"], "None", None),
        (["string", "null"], "12", "12"),
        (["string", "array"], "[1]", [1]),
        (["string", "array"], "[1] and more", "[1] and more"),
    ],
)
def test_xml_values_are_typed_by_the_schema(kind, text, value):
    prepared = prepare("qwen-xml", tools=(Tool("f", "", {"properties": {"a": {"type": kind}}}),))
    assert understood(prepared, written("qwen-xml", ("f", {"a": text})))[2] == [("f", {"a": value})]


@pytest.mark.parametrize(
    "reasoning_format, expected",
    [
        ("deepseek", ("Yes.", "Hm.")),
        ("deepseek-legacy", ("<think>\nHm.\n</think>\n\nYes.", "Hm.")),
        ("none", ("<think>\nHm.\n</think>\n\nYes.", "")),
    ],
)
def test_reasoning_formats(reasoning_format, expected):
    prepared = chat_of("hermes", reasoning_format=reasoning_format).prepare(Conversation([USER]))
    assert understood(prepared, thought("hermes", "Hm.") + "Yes.")[:2] == expected


def test_an_answer_under_a_schema_starts_with_its_json():
    assert understood(prepare("generic", tools=(), schema={}), "\n [1]") == ("[1]", "", [])


def test_unfinished_reasoning_is_reasoning():
    assert understood(prepare("hermes"), "<think>Hm, </th") == ("", "Hm, </th", [])


@every_format
@seeded
@given(data=st.data())
def test_any_chunking_of_any_damage(syntax, data):
    calls = [("write", FILE), ("write", LONG), ("weather", OSLO)]
    text = thought(syntax, "Hm.") + written(syntax, *data.draw(st.permutations(calls))[:2])
    noise = st.sampled_from([*CONTROLS, *'{}[]",:\\\n <', "</parameter>", "\\u12", "\ud800"])
    for _ in range(data.draw(st.integers(0, 3))):
        place = data.draw(st.integers(0, len(text)))
        text = text[:place] + data.draw(noise) + text[place + data.draw(st.integers(0, 9)) :]
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    prepared = prepare(syntax)
    assert parse(prepared, text) == parse(prepared, *text) == parse(prepared, *(text[a:b] for a, b in pairwise(cuts)))


@every_format
@pytest.mark.parametrize("unit", [" ", "<tool_call>[TOOL_CALLS]<|tool_call>x"])
def test_time_is_linear(syntax, unit):
    prepared = prepare(syntax)

    def seconds(count):
        start = time.thread_time()
        parse(prepared, unit * count, *[unit] * count, *written(syntax, ("write", {"text": "a" * count})))
        return time.thread_time() - start

    limit = 30 * seconds(400) + 0.05
    assert any(seconds(4000) < limit for _ in range(3))  # a garbage collection can spoil one


@pytest.mark.parametrize("syntax", ["hermes", "gemma4", "gpt-oss"])
def test_the_parser_tells_when_it_is_within_reasoning(syntax):
    parser, (opener, closer) = prepare(syntax).parser(), thought(syntax, "@").split("@")
    states = [parser.is_reasoning]
    for text in (opener + "H", "m.", closer, said(syntax, "Yes.")):
        parser.feed(text)
        states.append(parser.is_reasoning)
    assert states == [False, True, True, False, False]
