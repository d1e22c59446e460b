"""Strings with limits, values with several readings, and unlisted keys, in each way of writing arguments."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

from llmsrv.chat.calls.automaton import automaton_of
from llmsrv.chat.conversation import Tool
from llmsrv.formats.gguf_file import read_gguf
from llmsrv.formats.tokenizer.from_gguf import tokenizer_from_gguf
from llmsrv.grammar.grammars import Grammars
from tests.chat.cases import published_source
from tests.chat.made_templates import BARE, MADE, each_argument, each_call, template
from tests.chat.speakers import Speaker
from tests.chat.test_checked_values import faults

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
_QWEN = each_argument("<parameter={{ key }}>\n" + BARE + "\n</parameter>\n")
SOURCES = {
    "padded": template(each_call("<tool_call>\n<function={{ name }}>\n" + _QWEN + "</function>\n</tool_call>")),
    "cdata": MADE["tags around Python and CDATA"][1],
    "typed": MADE["tags that give the type"][1],
    "nested": MADE["nested tags"][1],
    "python": MADE["Python"][1],
    "json": MADE["an object for each call"][1],
}
every_way = pytest.mark.parametrize("way", [*SOURCES, "gemma"])


@cache
def speaker_of(way, controls=False):
    return Speaker(SOURCES.get(way) or published_source("google-gemma-4-31B-it"), controls=controls)


def object_of(**members):
    return {"type": "object", "properties": members, "required": list(members)}


def call(speaker, schema, arguments):
    return speaker.prepare(tools=(Tool("edit", "", schema),)), speaker.calling(("edit", arguments))


def check_passes(speaker, schema, arguments):
    prepared, text = call(speaker, schema, arguments)
    assert speaker.accepts(prepared, text) and not faults(prepared, text), text
    _, _, calls = speaker.heard(prepared, text)
    assert json.dumps(calls, sort_keys=True) == json.dumps([["edit", arguments]], sort_keys=True)


PROSE = 'a </par </va </se <|" ]<]mini é\n'
# The limits, a value within them, one outside them, and whether the grammar holds them.
LIMITS = [
    ({"maxLength": 100}, PROSE * 3, PROSE * 4, True),
    ({"minLength": 256, "maxLength": 4096}, PROSE * 9, PROSE, True),
    ({"maxLength": 5000}, PROSE, "x" * 5001, False),
    ({"minLength": 300}, PROSE * 10, PROSE, False),
    ({"pattern": "cat|dog"}, "a cat </pa", "a cow", True),
    ({"pattern": "[a-m].{30}$"}, "xa" * 30 + "ax", "x" * 40, False),
    ({"pattern": "^[a-z]+$", "maxLength": 255}, "abc", "a" * 256, True),
    ({"pattern": "[a-m].{6}$", "maxLength": 2000}, "xa" * 10 + "ax", "a" * 2001, False),
    ({"pattern": r"\p{Lu}\p{Ll}{3}\d$", "maxLength": 60}, "é Éaaa1", "A" * 60 + "aaa1", False),
    ({"format": "uri", "minLength": 1, "maxLength": 2083}, "https://a.b/c?d=1&e=2", "a b", True),
    ({"format": "uri", "pattern": "^https:"}, "https://a.b", "https: b", False),
]


@every_way
def test_a_limit_on_a_string_is_held_or_checked(way):
    speaker = speaker_of(way)
    for limits, good, bad, is_held in LIMITS:
        schema = object_of(a=TEXT | limits)
        check_passes(speaker, schema, {"a": good})
        prepared, text = call(speaker, schema, {"a": bad})
        assert not speaker.accepts(prepared, text) or faults(prepared, text), limits
        if way != "python" or limits == {"maxLength": 100}:  # its escapes leave more to the check
            assert (prepared.watch is None) == is_held, limits


@cache
def real_vocabulary():
    if "LLMSRV_TEST_DATA" not in os.environ:
        pytest.skip("LLMSRV_TEST_DATA names no folder of vocabularies")
    path = Path(os.environ["LLMSRV_TEST_DATA"], "tokenizers", "ggml-vocab-gpt-2.gguf")
    tokenizer = tokenizer_from_gguf(read_gguf(path).metadata)
    return Grammars(tokenizer), tokenizer


@pytest.mark.slow
@every_way
def test_a_real_vocabulary_can_follow_a_limited_string(way):
    grammars, tokenizer = real_vocabulary()
    for limits, good, _, _ in [*LIMITS, ({"maxLength": 4096}, (PROSE + " internationalization" * 10) * 16, "", True)]:
        schema = object_of(a=TEXT | limits, b={"type": "array", "items": object_of(c=TEXT | limits)})
        prepared, text = call(speaker_of(way), schema, {"a": good, "b": [{"c": good[:400]}]})
        matcher = grammars.lark(prepared.grammar).start.deep_copy()
        for token in tokenizer.encode(text, add_special=False, parse_special=False):
            matcher.compute_bitmask()
            assert matcher.consume_token(token), (limits, matcher.get_error())
        assert matcher.is_accepting()


@pytest.mark.parametrize(
    ("pattern", "states", "good", "bad"),
    [
        ("a{2,3}", 4, "aaa", "a"),
        (r"(?:ab|c)+\d?", 5, "abc1", "ac"),
        ("(?i:[a-c]{2,})x*", 4, "aBcx", "ax"),
        (r"(?s:.*)a.{2}", 9, "bbabb", "abbb"),
    ],
)
def test_an_automaton_counts_its_states_and_matches(pattern, states, good, bad):
    automaton = automaton_of(pattern)
    assert automaton.states == states and automaton.matches(good) and not automaton.matches(bad)


@pytest.mark.parametrize(
    "pattern", [".*a.{20}", ".*a{99}", "a{5000}", "((){999}){999}", "(" * 3000, "(?=a)", "a)", "[z-a]"]
)
def test_a_large_or_strange_pattern_has_no_automaton(pattern):
    assert automaton_of(pattern) is None


@pytest.mark.parametrize("way", ["padded", "cdata", "typed", "nested"])
@pytest.mark.parametrize("controls", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_value_is_read_so_that_the_whole_call_fits(way, controls):
    speaker = speaker_of(way, controls)
    branches = [
        object_of(k={"const": "a"}, n=WHOLE),
        object_of(k={"const": "b"}, n=TEXT),
        object_of(k={"const": "c"}, n={"type": "array", "items": WHOLE}),
        object_of(k={"const": "d"}, n={"enum": ["x", True]}),
    ]
    union = {"type": "object", "oneOf": branches}
    for k, n in [("a", 7), ("b", "7"), ("b", "[7]"), ("b", "true"), ("c", [7]), ("d", "x"), ("d", True)]:
        check_passes(speaker, union, {"k": k, "n": n})
        check_passes(speaker, union, {"n": n, "k": k})
    check_passes(speaker, object_of(u=union), {"u": {"k": "b", "n": "7"}})
    either = {"anyOf": [{"enum": [1, 5]} if way == "nested" else WHOLE | {"maximum": 9}, TEXT | {"minLength": 2}]}
    check_passes(speaker, object_of(a=either, b=either, c={"enum": ["1", 2]}), {"a": 5, "b": "55", "c": "1"})
    check_passes(speaker, object_of(a={"anyOf": [TEXT | {"minLength": 1}, {"type": "array"}]}), {"a": []})
    named = [object_of(k=TEXT | {"pattern": "^a"}, n=WHOLE), object_of(k=TEXT | {"pattern": "^b"}, n=TEXT)]
    check_passes(speaker, {"type": "object", "anyOf": named}, {"n": "7", "k": "be"})


@every_way
def test_a_key_that_is_read_back_passes_the_grammar(way):
    speaker, counts = speaker_of(way, True), {"type": "object", "additionalProperties": WHOLE}
    for key in ("a b", "a,b", "é.py", "it's", 'a"b', "a\\b", "a\tb", "a\x01b", "a\x7fb", "a\xa0b", "[a]"):
        check_passes(speaker, object_of(m=counts), {"m": {key: 1, "z": 2}})
        check_passes(speaker, object_of(m=counts | object_of(z=WHOLE)), {"m": {key: 1, "z": 2}})
    prepared, text = call(speaker, object_of(m=counts | object_of(z=TEXT)), {"m": {"z": "x", "y": 1}})
    assert speaker.accepts(prepared, text) and not speaker.accepts(prepared, "z".join(text.rsplit("y", 1)))


def test_a_key_with_a_pattern_may_have_escapes():
    counts = {"type": "object", "additionalProperties": WHOLE, "propertyNames": {"maxLength": 4}}
    check_passes(speaker_of("json"), object_of(m=counts), {"m": {'a"\\b': 1}})
