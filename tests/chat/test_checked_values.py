"""Each schema is held by its grammar or checked afterwards. jsonschema-rs, which llmsrv does not use, is the judge."""

import json
import random

import jsonschema_rs
import pytest

from llmsrv.chat.conversation import Tool
from llmsrv.grammar.schema.validation import fault_in
from tests.chat.cases import (
    EOS,
    PIECES,
    SIGNATURES,
    USER,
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
from tests.chat.schemas import SCHEMAS

UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
WAYS = ("hermes", "qwen-xml", "gemma4")  # the others write arguments as the first does
WEIGHTS = [40 if piece in b'"]},' or piece == b'<|"|>' else 8 if piece in b"ab012" else 0.3 for piece in PIECES]


def watched(prepared, *texts, is_cut=False):
    if prepared.watch is None:
        return []
    watch = prepared.watch()
    return [value for at, text in enumerate(texts) for value in watch.feed(text, at)] + watch.finish(is_cut=is_cut)


def faults(prepared, text):
    return [fault for value in watched(prepared, text) if (fault := fault_in(value.schema, value.text, False))]


def walk(prepared, chance):
    gate, tokens, planned = gate_of(prepared), [], []
    while not allows(gate, EOS):
        mask = int.from_bytes(gate.allowed.tobytes(), "little")
        allowed = [token for token in range(len(PIECES)) if mask >> token & 1]
        if not planned and chance.random() < 0.2:
            planned = list(b"\n</parameter>") if b"<parameter" in b"".join(PIECES[each] for each in tokens) else []
        if not planned or planned[0] not in allowed:
            planned = chance.choices(allowed, [WEIGHTS[token] for token in allowed])
        tokens.append(planned.pop(0))
        assert follows(gate, tokens[-1:])
        if len(tokens) > 300:
            return None
    return b"".join(PIECES[token] for token in tokens).decode()


def calling(syntax, schema):
    return prepare(syntax, tools=(Tool("f", "", schema),), named_tool="f")


@pytest.mark.parametrize("syntax", WAYS)
@pytest.mark.parametrize("name", SCHEMAS)
def test_an_ordinary_schema_admits_its_value_and_is_checked_only_if_it_must_be(syntax, name):
    schema, value, is_held = SCHEMAS[name]
    prepared, text = calling(syntax, schema), written(syntax, ("f", value))
    assert accepts(prepared, text) and not faults(prepared, text)
    assert not accepts(prepared, written(syntax, ("f", {})))
    assert is_held is None or (prepared.watch is None) == is_held


@pytest.mark.slow
@pytest.mark.parametrize("syntax", WAYS)
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_call_passes_just_if_it_is_valid(syntax, name):
    schema, chance = SCHEMAS[name][0], random.Random(0)
    draft = jsonschema_rs.Draft7Validator if "draft 7" in name or name == "dependencies" else None
    # To this judge every letter is part of a word, and to ECMA-262 only an ASCII one is.
    judged = json.loads(json.dumps(schema).replace(r"\\ba\\b", "(?<![A-Za-z0-9_])a(?![A-Za-z0-9_])"))
    judge = (draft or jsonschema_rs.Draft202012Validator)(judged, validate_formats=False)
    prepared = calling(syntax, schema)
    texts = list(filter(None, (walk(prepared, chance) for _ in range(12))))
    assert texts
    for text in texts:
        _, _, [(_, arguments)] = parse(prepared, text)
        assert judge.is_valid(json.loads(arguments)) == (not faults(prepared, text)), arguments


@pytest.mark.parametrize("syntax", SIGNATURES)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_only_a_call_that_needs_a_check_is_held_back(syntax, choice):
    prepared = prepare(syntax, tools=(Tool("f", "", UNIQUE), WEATHER), tool_choice=choice)
    assert not watched(prepared, *written(syntax, ("weather", {"city": "Oslo"})))
    text = written(syntax, ("f", {"a": [1] * 200}))
    (value,) = watched(prepared, *text)
    assert fault_in(value.schema, value.text, False) == "breaks `uniqueItems` at $.a"
    assert prepared.parser().feed(text[: value.start]) == [] and "1" not in text[: value.start]
    assert not watched(prepared, *text[: text.index("1") + 300], is_cut=True)


@pytest.mark.parametrize("syntax", ["hermes", "gemma4", "gpt-oss", "llama3"])
def test_an_answer_is_checked_without_its_reasoning(syntax):
    prepared, lead = prepare(syntax, schema=UNIQUE), "" if syntax == "llama3" else thought(syntax, "Hm.")
    text = lead + said(syntax, '{"a": [1, 1]}')
    (value,) = watched(prepared, *text)
    assert (value.text, value.start) == ('{"a": [1, 1]}', text.index("{"))
    assert not watched(prepared, *text, is_cut=True)
    assert all(value.subject != "the reply" for value in watched(prepared, written(syntax, ("weather_now", {}))))


@pytest.mark.parametrize(
    ("syntax", "fields", "text"),
    [
        ("llama3", {}, '{"name": "weather", "arguments": {}}'),
        ("llama3", {}, '{"type": "function", "name": "weather", "parameters": {}}'),
        ("llama3", {}, '{"parameters": {}, "name": "weather"}'),
        ("llama3", {"schema": {}}, '{"name": "weather", "parameters": {}}'),
        (
            "gpt-oss",
            {"messages": [USER, {"role": "assistant", "content": "So"}]},
            "<|end|><|start|>assistant" + written("gpt-oss", ("weather", {})),
        ),
    ],
)
def test_a_call_that_the_grammar_takes_for_text_is_checked(syntax, fields, text):
    assert faults(prepare(syntax, **fields), text) == ["breaks `required` at $"]


@pytest.mark.parametrize("syntax", SIGNATURES)
def test_spelling_out_a_control_token_does_not_escape_the_grammar(syntax):
    lead = {"llama3": "<|python_tag|>", "gpt-oss": "<|end|><|start|>assistant"}.get(syntax, "")
    gate = gate_of(prepare(syntax))
    if syntax == "gpt-oss":
        assert follows(gate, [PIECES.index(b"<|channel|>"), *b"final", PIECES.index(b"<|message|>")])
    assert not follows(gate, (lead + written(syntax, ("weather", {}))).encode())


def test_a_value_that_fits_under_no_reading_is_checked():
    schema = {"properties": {"a": {"anyOf": [{"type": "integer", "minimum": 10}, {"type": "string", "minLength": 2}]}}}
    assert faults(calling("qwen-xml", schema), written("qwen-xml", ("f", {"a": 5})))
