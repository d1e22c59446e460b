"""GBNF, JSON Schema and Lark: each is enforced or refused, and none holds up the engine."""

import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from llmsrv.engine import constraint as constraint_module
from llmsrv.engine.constraint import Gate
from llmsrv.engine.grammar import Grammars
from llmsrv.errors import RequestError

PIECES = [*(bytes([byte]) for byte in range(256)), b"<end>", b"<tool>", b"", b'{"', b'":']
END, TOOL, PADDING = 256, 257, 258
VOCABULARY = SimpleNamespace(pieces=PIECES, control_ids=frozenset({END, TOOL}), end_ids=frozenset({END}))
GRAMMARS = Grammars(VOCABULARY)

OBJECT, ARRAY, STRING, INTEGER, NUMBER = ({"type": name} for name in ("object", "array", "string", "integer", "number"))
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (4, 7))
HAS_A = {"properties": {"a": INTEGER}}


def gate_for(constraint):
    return Gate(constraint, (), VOCABULARY.end_ids, len(PIECES))


def allowed(gate):
    return np.flatnonzero(np.unpackbits(gate.allowed.view(np.uint8), bitorder="little")).tolist()


def admits(constraint, text):
    gate = gate_for(constraint)
    for token in text.encode() if isinstance(text, str) else text:
        if token not in allowed(gate):
            return False
        gate.accept(token)
        gate.prepare()
    return END in allowed(gate)


def check(constraint, good, bad):
    assert [text for text in (*good, *bad) if admits(constraint, text)] == good


def short(value):
    return str(value)[:40]


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= root "+" n | n\nn ::= [0-9]+', ["1", "12+3+4"], ["", "1+", "+1"]),
        ('root ::= a\na ::= b "x" | "y"\nb ::= a "z"', ["y", "yzxzx"], ["yz", "yx"]),
        ('root ::= root [+*] root | "-" root | root "!" | "(" root ")" | "1"', ["-1!+(1*-1)!*1"], ["1+", "(1", "1-1"]),
        ('root ::= root root | "(" root ")" | ""', ["", "(()())()"], ["(()", ")("]),
        ('root ::= [a-z]* "ab" [a-z]', ["abc", "ababab" + "b"], ["ab", "abab"]),
        ('root ::= "a"{2,3} "b"{2,} "c"{2}', ["aabbcc", "aaabbbbcc"], ["abbcc", "aaaabbcc", "aabbc"]),
        ("root ::= " + "[a-z]? " * 600, ["", "z" * 600], ["z" * 601]),
        (r'root ::= "\x41\u00e9\U0001F989\n\"\\" [^a-c\]] [+-] .', ['Aé🦉\n"\\d-茶'], ['Aé🦉\n"\\]-茶']),
        ('# note\r\nroot ::= ( # why\r\n "#"\r\n | my-rule\r\n)\r\nmy-rule ::= "b" |\r\n "c"\r\n', ["#", "c"], [""]),
        ('root ::= <tool> "a" <[257]> !<tool>', [[TOOL, 97, TOOL, 98]], [[TOOL, 97, TOOL, TOOL], "<tool>a<tool>b"]),
        ("root ::= .*", ["<tool>"], [[TOOL], [PADDING], [0xFF], [0xC3]]),
    ],
    ids=short,
)
def test_gbnf(source, good, bad):
    check(GRAMMARS.gbnf(source), good, bad)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no rule named `root`; add"),
        ("root ::= item", "`item` but does not define it; add"),
        ('root ::= "a" root', "never ends; give"),
        ('root ::= "a"\nb ::= "x', "line 2, column 9: .* not closed; add"),
        ('root = "a"', "expected `::=`"),
        ('root ::= ("a"', r"expected `\)`"),
        ("root ::= 'a'", "double quotes"),
        ('root ::= "a"\n| "b"', "to go on over lines"),
        (r"root ::= [\d]", "unknown escape; use"),
        ('root ::= "a"{3,2}', "larger count must come second"),
        ("root ::= <nope>", "not a token of this model"),
        ("root ::= <[999]>", "not a token of this model"),
        ('root ::= "\ud800"', "matches no text"),
        ('root ::= "a"{100001}', "at most 100000"),
        ("root ::= " + "(" * 10_000, "at most 64 levels"),
        ('root ::= "a"' + "*" * 10_000, "at most 64 levels"),
        ("#" * (2**18 + 1), "at most 262144 characters"),
        ("".join(f"r{n} ::= .\n" for n in range(4097)), "at most 4096 rules"),
        ("root ::= " + '"a"? "b"? ' * 251, "at most 500 optional parts"),
        (
            'root ::= r0\nr30 ::= "a"? "b"?\n' + "".join(f"r{n} ::= r{n + 1} r{n + 1}\n" for n in range(30)),
            "at most 500",
        ),
        ("root ::= " + "x " * 20_001 + '\nx ::= "(" x ")" | ""', "too complex"),
    ],
    ids=short,
)
def test_bad_gbnf_is_refused(source, message):
    with pytest.raises(RequestError, match=message):
        GRAMMARS.gbnf(source)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (True, ["1", '"a"', '[{"a": null}]'], ["", "a", "[1,]"]),
        (OBJECT, ["{}", '{\n  "a": [1.5e3, "é\\n"]\n}'], ["[]", "{} ", "{  }", "{" + "\n" * 3 + "}", '{"a":"\n"}']),
        (HAS_A | {"required": ["a"]}, ['{"a":1}'], ["1", "{}", '{"a":"x"}', '{"a":1,"b":1}']),
        (HAS_A | {"required": ["a"], "minProperties": 2}, ['{"a":1,"b":2}'], ['{"a":1}', '{"a":1,"a":1}']),
        (HAS_A | {"required": ["b"]}, ['{"a":1,"b":2}'], ['{"a":1}']),
        (HAS_A | {"additionalProperties": True}, ['{"a":1,"b":"x"}'], ['{"a":1,"a":"x"}', '{"\\u0061":"x"}']),
        ({"allOf": [HAS_A, {"properties": {"b": STRING}}]}, ['{"a":1,"b":"x"}'], ['{"a":1,"b":1}']),
        (OBJECT | {"patternProperties": {"^a": INTEGER}}, ['{"ab":1}'], ['{"ab":"x"}', '{"\\u0061":"x"}']),
        (OBJECT | {"minProperties": 1, "maxProperties": 1}, ['{"a":1}'], ["{}", '{"a":1,"b":1}']),
        ({"properties": {"not": INTEGER, "$schema": {"const": {"$schema": 1}}}}, ['{"$schema":{"$schema":1}}'], ["1"]),
        ({"items": INTEGER, "minItems": 1, "maxItems": 2}, ["[1]", "[1, 2]"], ["1", "[]", "[1,2,3]", "[1.5]"]),
        (DRAFT_7 | {"prefixItems": [INTEGER], "items": False}, ["[1]"], ['["a"]', "[1,2]"]),
        (DRAFT_7 | {"items": [INTEGER], "additionalItems": False}, ["[1]"], ['["a"]', "[1,2]"]),
        (DRAFT_4 | {"const": 1}, ["1"], ["2"]),
        (DRAFT_4 | INTEGER | {"minimum": 1, "exclusiveMinimum": True}, ["2"], ["1"]),
        ({"enum": ["a", 1, None, "\x01"]}, ['"a"', "1", "null", '"\\u0001"'], ['"b"', "2"]),
        (STRING | {"minLength": 2, "maxLength": 3}, ['"茶茶"', '"a\\nb"'], ['"茶"', '"abcd"']),
        (STRING | {"pattern": r"b\d"}, ['"ab1c"'], ['"ab"', '"b٣"']),
        (STRING | {"format": "date"}, ['"2024-02-29"'], ['"2024-02-30"', '"soon"']),
        (INTEGER | {"minimum": -3, "exclusiveMaximum": 9, "multipleOf": 3}, ["-3", "6"], ["-6", "4", "9"]),
        (NUMBER | {"exclusiveMinimum": 0, "maximum": 1.7e308}, ["0.5", "7"], ["0", "-0.5"]),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, ["-5", str(2**53 - 1)], [str(2**63)]),
        ({"oneOf": [INTEGER, STRING]}, ["1", '"a"'], ["null"]),
        ({"anyOf": [INTEGER, {"items": {"$ref": "#"}}]}, ["[1,[[2]]]"], ['[["a"]]']),
        ({"$ref": "#/$defs/n", "$defs": {"n": INTEGER}, "minimum": 5}, ["5"], ["4", '"a"']),
        (ARRAY | {"uniqueItems": False, "title": "t", "x-note": 1}, ["[1,1]"], ["1"]),
        (OBJECT | {"propertyNames": STRING, "additionalProperties": INTEGER}, ['{"a":1}'], ['{"a":"x"}']),
    ],
    ids=short,
)
def test_schema_is_enforced(schema, good, bad):
    before = json.dumps(schema)
    check(GRAMMARS.json_schema(schema), good, bad)
    assert json.dumps(schema) == before


UNSUPPORTED = {
    "uniqueItems": True, "contains": INTEGER, "not": INTEGER, "if": INTEGER, "dependencies": {"a": ["b"]},
    "dependentRequired": {"a": ["b"]}, "dependentSchemas": {"a": False}, "propertyNames": {"maxLength": 1},
    "unevaluatedProperties": False, "unevaluatedItems": False, "$dynamicRef": "#a", "minProperties": 2,
}  # fmt: skip


@pytest.mark.parametrize("keyword", UNSUPPORTED)
@pytest.mark.parametrize("more", [{}, DRAFT_4, DRAFT_7, {"x-guidance": {"lenient": True}}], ids=short)
def test_an_unsupported_keyword_is_refused_wherever_it_is(keyword, more):
    part = more | {keyword: UNSUPPORTED[keyword]}
    for schema in (part, more | {"properties": {"a": part}}, more | {"$ref": "#/kept/0", "kept": [part]}):
        for build in (GRAMMARS.json_schema, lambda schema: GRAMMARS.lark(f"start: %json {json.dumps(schema)}")):
            with pytest.raises(RequestError) as refusal:
                build(schema)
            assert f"`{keyword}`" in str(refusal.value)


def with_properties(count, value=True):
    return {"properties": {f"p{n}": value for n in range(count)}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (False, "admits no value"),
        ([], "must be an object"),
        ({"type": "text"}, "text"),
        ({"const": float("nan")}, "not valid JSON"),
        ({"const": "\ud800"}, "not valid JSON"),
        (STRING | {"format": "colour"}, "format `colour`; leave it out"),
        (STRING | {"pattern": "^[a-z$"}, "unclosed character class"),
        (STRING | {"pattern": "(?=a)"}, "look-around"),
        ({"oneOf": [INTEGER, NUMBER]}, "use `anyOf`"),
        ({"oneOf": [HAS_A | {"required": ["a"]}, with_properties(1) | {"required": ["p0"]}]}, "use `anyOf`"),
        ({"$ref": "other.json"}, "nothing is fetched"),
        ({"$ref": "#/nope"}, "does not exist"),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "requires itself"),
        (ARRAY | {"minItems": 3, "maxItems": 2}, "minItems"),
        ({"enum": [[2**53 + 1]]}, "use a string"),
        (INTEGER | {"minimum": 2**53 + 1}, "use a string"),
        (STRING | {"pattern": "a?" * 501}, "at most 1000 characters"),
        ({"title": "x" * 2**18}, "at most 262144 characters"),
        (json.loads('{"items":' * 101 + "{}" + "}" * 101), "at most 100 levels"),
        (with_properties(501), "at most 500 properties"),
        (with_properties(11, with_properties(500)), "at most 5000 properties"),
        ({"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]}, "too complex"),
    ],
    ids=short,
)
def test_a_bad_schema_is_refused_quickly(schema, message):
    started = time.process_time()
    with pytest.raises(RequestError, match=message):
        GRAMMARS.json_schema(schema)
    assert time.process_time() - started < 2


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)} | {"7000": INTEGER}
    check(GRAMMARS.json_schema({"$ref": "#/$defs/0", "$defs": chain}), ["1"], ["[]"])


def test_lark_with_a_schema():
    schema = HAS_A | OBJECT | {"x-guidance": {"whitespace_flexible": False}}
    constraint = GRAMMARS.lark(f'start: "%json " call\ncall: %json {json.dumps(schema)}')
    check(constraint, ['%json {"a":1}'], ['%json { "a":1}', '%json {"a":"x"}', '%json {"b":1}'])
    with pytest.raises(RequestError, match="cannot be enforced"):
        GRAMMARS.lark("start: missing")
    with pytest.raises(RequestError, match="`pattern` may be at most"):
        GRAMMARS.lark(f"start: /{'a?' * 2001}/")


def test_choices_share_a_constraint_and_any_walk_is_valid():
    flags = {"items": {"type": "boolean"}, "maxItems": 3}
    members = {"n": INTEGER | {"minimum": 7, "maximum": 300}, "s": STRING | {"maxLength": 4}, "f": flags}
    constraint = GRAMMARS.json_schema({"properties": members, "required": [*members]})

    def walk(seed):
        rng, gate, text = random.Random(seed), gate_for(constraint), b""
        while not gate.accept(token := rng.choice(allowed(gate))):
            text += PIECES[token]
            gate.prepare()
        return json.loads(text)

    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(walk, range(40)))
    assert values == [walk(seed) for seed in range(40)]
    assert all([*value] == [*members] and 7 <= value["n"] <= 300 and len(value["s"]) <= 4 for value in values)


def test_an_ambiguous_expression_grammar_stays_fast():
    constraint = GRAMMARS.gbnf('root ::= root [+*] root | "(" root ")" | [0-9]')
    assert admits(constraint, "1+(2*3)*" * 300 + "4")


def test_a_grammar_that_grows_ever_slower_fails_its_own_request(monkeypatch):
    monkeypatch.setattr(constraint_module, "SECONDS_PER_TOKEN", 0.002)
    monkeypatch.setattr(constraint_module, "MOST_SAVED_SECONDS", 0.1)
    constraint = GRAMMARS.gbnf('root ::= x "!"\nx ::= x x x | x x "b" | "a" x "a" | "a" | ""')
    started = time.thread_time()
    with pytest.raises(RequestError, match=r"make it (simpler|less ambiguous)"):
        admits(constraint, "a" * 5000)
    assert time.thread_time() - started < 5
    assert admits(constraint, "aa!")


@pytest.mark.parametrize(("seconds", "passes"), [(0.02, True), (0.04, False)])
def test_time_is_allowed_by_the_token(monkeypatch, seconds, passes):
    # Each token reads the clock around two calls.
    monkeypatch.setattr(constraint_module, "time", SimpleNamespace(thread_time=itertools.count(0, seconds).__next__))
    constraint = GRAMMARS.gbnf('root ::= "a"*')
    assert admits(constraint, "a" * 20)
    if passes:
        assert admits(constraint, "a" * 200)
    else:
        with pytest.raises(RequestError, match=r"over 0\.05 s a token"):
            admits(constraint, "a" * 200)
