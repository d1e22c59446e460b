import json
import random

import pytest

from llmsrv.chat.conversation import Tool
from llmsrv.system.errors import RequestError
from tests.chat.cases import (
    EOS,
    FILE,
    OSLO,
    PIECES,
    SIGNATURES,
    SINGLE,
    TOOLS,
    WEATHER,
    accepts,
    allows,
    follows,
    gate_of,
    parse,
    prepare,
    said,
    thought,
    written,
)

pytestmark = [pytest.mark.parametrize("syntax", SIGNATURES), pytest.mark.parametrize("controls", [True, False])]
THINKERS = ("generic", "hermes", "qwen-xml", "gemma4", "gpt-oss")
PERSON = {"type": "object", "properties": {"name": {"type": "string"}}, "additionalProperties": False}


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_calls_follow_their_schema(syntax, controls, choice):
    prepared = prepare(syntax, controls, tool_choice=choice)
    for call in (("weather", OSLO), ("weather", {"city": "Lima"}), ("write", FILE), ("weather_now", {})):
        assert accepts(prepared, written(syntax, call)), call
        assert syntax not in THINKERS or accepts(prepared, thought(syntax, "Hm.") + written(syntax, call))
    for wrong in ({}, {"city": "Rome"}, OSLO | {"days": 10}, OSLO | {"days": "x"}, OSLO | {"wind": 1}):
        assert not accepts(prepared, written(syntax, ("weather", wrong))), wrong
    assert not accepts(prepared, written(syntax, ("write", FILE | {"owner": {"boss": {"name": 1}}})))
    for prose in ("It rains.", "", '{"name": "Al"}'):
        assert accepts(prepared, said(syntax, prose)) == (choice == "auto")


def test_auto_leaves_text_and_reasoning_free(syntax, controls):
    prepared = prepare(syntax, controls)
    if syntax != "llama3":
        lead = "<|channel|>commentary<|message|>So.<|end|><|start|>assistant" if syntax == "gpt-oss" else "So."
        assert accepts(prepared, lead + written(syntax, ("weather", OSLO)))
        assert not accepts(prepared, lead + written(syntax, ("launch", OSLO)))
    if syntax in THINKERS:
        assert accepts(prepared, thought(syntax, "Hm.") + said(syntax, "It rains."))


def test_named_tool(syntax, controls):
    prepared = prepare(syntax, controls, named_tool="weather")
    assert accepts(prepared, written(syntax, ("weather", OSLO)))
    assert not accepts(prepared, written(syntax, ("write", FILE)))
    assert not accepts(prepared, said(syntax, "It rains."))


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_parallel_calls(syntax, controls, choice):
    two = written(syntax, ("weather", OSLO), ("weather_now", {}))
    single = syntax in SINGLE or (syntax, choice) == ("generic", "required")
    assert accepts(prepare(syntax, controls, tool_choice=choice), two) != single
    assert not accepts(prepare(syntax, controls, tool_choice=choice, parallel_tool_calls=False), two)


@pytest.mark.parametrize("tools", [(), TOOLS])
def test_schema_of_the_answer(syntax, controls, tools):
    prepared = prepare(syntax, controls, tools=tools, schema=PERSON)
    assert accepts(prepared, said(syntax, '{"name": "weather"}')) and accepts(prepared, said(syntax, '{"name":"Al"}'))
    assert syntax not in THINKERS or accepts(prepared, thought(syntax, "Hm.") + said(syntax, '{"name": "Al"}'))
    assert not accepts(prepared, said(syntax, '{"name": 1}')) and not accepts(prepared, said(syntax, "Al"))
    assert accepts(prepared, written(syntax, ("weather", OSLO))) == bool(tools)


@pytest.mark.parametrize(
    "schema, good, bad",
    [
        ({"type": "string", "pattern": r"^\d+/[a-z]$"}, "12/a", "12/ab"),
        ({"type": "string", "pattern": "b"}, "abc", "ac"),
        ({"type": "string", "minLength": 2, "maxLength": 3}, "é\nb", "abcd"),
        ({"enum": ["a", "ab", 1, 12, None]}, 12, 2),
        ({"const": {"b": [1, "x"]}}, {"b": [1, "x"]}, {"b": [1]}),
        ({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}, [True, False], [True]),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, {"x": 1, "y": 2}, {"x": "s"}),
        ({"type": "array", "prefixItems": [{"type": "integer"}, {"type": "null"}], "minItems": 2}, [1, None, "x"], [1]),
        ({"type": "object", "patternProperties": {"^a": {"type": "integer"}}}, {"ab": 1, "b": "s"}, {"ab": "s"}),
        ({"type": "array"}, [1, "s", {"k": [None]}], {}),
        ({"allOf": [{"type": "integer"}, {"multipleOf": 5}]}, 15, 16),
    ],
)
def test_keywords(syntax, controls, schema, good, bad):
    tool = Tool("f", "", {"properties": {"a": schema}})
    prepared = prepare(syntax, controls, tools=(tool,), tool_choice="required")
    assert accepts(prepared, written(syntax, ("f", {"a": good})))
    assert not accepts(prepared, written(syntax, ("f", {"a": bad})))


@pytest.mark.parametrize("part", [{"$ref": "#/none"}, {"type": 5}, {"pattern": "("}, {"enum": []}])
def test_a_schema_that_is_not_valid_is_refused(syntax, controls, part):
    schema = {"type": "object", "properties": {"a": part}, "required": ["a"], "x-guidance": {"lenient": True}}
    with pytest.raises(RequestError, match="tool `odd` cannot be enforced"):
        prepare(syntax, controls, tools=(Tool("odd", "", schema), WEATHER))
    with pytest.raises(RequestError, match="response cannot be enforced"):
        prepare(syntax, controls, schema=schema)


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_one_keyword_beyond_a_grammar_leaves_the_others_in_force(syntax, controls, choice):
    part = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    tool = Tool("odd", "", {"properties": {"a": part}, "required": ["a"]})
    prepared = prepare(syntax, controls, tools=(tool, WEATHER), tool_choice=choice)
    assert accepts(prepared, written(syntax, ("odd", {"a": [1, 2]})))
    for call in (("odd", {}), ("odd", {"a": ["x"]}), ("weather", {})):
        assert not accepts(prepared, written(syntax, call))


def test_whatever_a_forced_grammar_allows_parses_as_a_call(syntax, controls):
    prepared, chance = prepare(syntax, controls, tool_choice="required"), random.Random(0)
    # Long tokens and closing marks are favoured, so that free text ends.
    weights = [60 if len(piece) > 1 or piece in b'"]}' else 1 for piece in PIECES]
    for _ in range(8):
        gate, tokens, planned = gate_of(prepared), [], []
        while not allows(gate, EOS):
            allowed = [token for token in range(len(PIECES)) if allows(gate, token)]
            if syntax == "qwen-xml" and not planned and chance.random() < 0.2:
                planned = list(b"</parameter>")
            if not planned or planned[0] not in allowed:
                planned = chance.choices(allowed, [weights[token] for token in allowed])
            tokens.append(planned.pop(0))
            assert follows(gate, tokens[-1:])
        text = b"".join(PIECES[token] for token in tokens).decode()
        content, _, [(name, arguments)] = parse(prepared, text)
        parameters = next(tool.parameters for tool in TOOLS if tool.name == name)
        assert not content, text
        assert (
            set(parameters.get("required", [])) <= json.loads(arguments).keys() <= set(parameters.get("properties", []))
        )


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("date", "2024-02-29", "2024-02-30"),
        ("date-time", "2024-01-31T23:59:00Z", "2024-01-31"),
        ("date", "2000-02-29", "2023-02-29"),
        ("duration", "P1DT2H", "P"),
        ("ipv6", "fe80::1", "1::2::3"),
        ("email", "a.b@example.org", "a.b"),
        ("ipv4", "10.0.0.255", "10.0.0.256"),
        ("uri", "https://example.org/a?b=%20", "no scheme"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    ],
)
def test_string_formats(syntax, controls, name, right, wrong):
    tool = Tool("f", "", {"properties": {"a": {"type": "string", "format": name}}, "required": ["a"]})
    prepared = prepare(syntax, controls, tools=(tool,), tool_choice="required")
    assert accepts(prepared, written(syntax, ("f", {"a": right})))
    assert not accepts(prepared, written(syntax, ("f", {"a": wrong})))
