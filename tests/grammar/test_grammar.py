"""GBNF, JSON Schema and Lark: each is enforced, checked or refused, and none holds up the engine."""

import itertools
import json
import mmap
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from llmsrv.grammar import constraint as constraint_module
from llmsrv.grammar import cost, isolation, trials
from llmsrv.grammar.constraint import Gate
from llmsrv.grammar.grammars import Grammars
from llmsrv.grammar.schema.validation import fault_in
from llmsrv.system.errors import RequestError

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


# A keyword that no grammar holds, with a value that fits it and one that does not.
CHECKED = {
    "uniqueItems": (True, "[1,true]", '[{"a":1},{"a":1.0}]'),
    "contains": (INTEGER, "[1]", '["a"]'),
    "not": (INTEGER, "1.5", "1"),
    "oneOf": ([INTEGER, NUMBER], "1.5", "1"),
    "pattern": ("(?<!a)b", '"b"', '"ab"'),
    "dependentRequired": ({"a": ["b"]}, '{"b":1}', '{"a":1}'),
    "dependentSchemas": ({"a": {"maxProperties": 1}}, '{"a":1}', '{"a":1,"b":1}'),
    "propertyNames": ({"not": {"const": "a"}}, '{"b":1}', '{"a":1}'),
    "minProperties": (2, '{"a":1,"b":1}', '{"b":1,"b":1}'),
    "minimum": (2**53 + 1, str(2**53 + 1), str(2**53)),
}


def fault(constraint, text):
    """What keeps a text from a client: the grammar, or else the check."""
    if not admits(constraint, text):
        return "grammar"
    if constraint.watch is None:
        return ""
    watch = constraint.watch()
    watch.feed(text, 0)
    (value,) = watch.finish(is_cut=False)
    return fault_in(value.schema, value.text, False)


@pytest.mark.parametrize("keyword", CHECKED)
@pytest.mark.parametrize("more", [{}, DRAFT_4, {"x-guidance": {"lenient": True}}], ids=short)
def test_a_keyword_that_no_grammar_holds_is_checked_wherever_it_is(keyword, more):
    rule, good, bad = CHECKED[keyword]
    part = more | {keyword: rule}
    within = more | {"properties": {"a": part, "n": INTEGER}}
    for schema, form in ((part, "%s"), (within, '{"a":%s}'), (more | {"$ref": "#/kept/0", "kept": [part]}, "%s")):
        constraint = GRAMMARS.json_schema(schema)
        assert fault(constraint, form % good) == "" and f"`{keyword}`" in fault(constraint, form % bad)
        with pytest.raises(RequestError):
            GRAMMARS.lark(f"start: %json {json.dumps(schema)}")
    assert fault(GRAMMARS.json_schema(within), '{"n":"x"}') == "grammar"


@pytest.mark.parametrize(
    ("schema", "good", "bad", "words"),
    [
        (STRING | {"pattern": r"^(?!x)\d\w$"}, '"1a"', '"aa"', "grammar"),
        (STRING | {"not": {"pattern": r"^\d$"}}, '"٣"', '"3"', "`not`"),
        (STRING | {"not": {"pattern": r"^[\w-.]$"}}, '"é"', '"-"', "`not`"),
        (STRING | {"not": {"pattern": "^a$"}}, '"a\\n"', '"a"', "`not`"),
        (STRING | {"pattern": r"\ba"}, '"éa"', '"ba"', "`pattern`"),
        (STRING | {"pattern": r"^(?=\p{Lu})(?<c>[^])\k<c>\u{21}$"}, '"ÉÉ!"', '"éé!"', "`pattern`"),
        ({"oneOf": [STRING | {"format": "date"}, STRING | {"maxLength": 10}]}, '"soon"', '"2024-01-01"', "`oneOf`"),
        ({"items": {"multipleOf": 0.01}, "uniqueItems": True}, "[0.07]", "[0.07,0.07]", "`uniqueItems` at $"),
        ({"anyOf": [{"type": "null"}, ARRAY | {"uniqueItems": True}]}, "[1]", "[1,1]", "`uniqueItems`"),
        ({"if": {"minimum": 5}, "then": {"multipleOf": 2}}, "6", "7", "`then` > `multipleOf`"),
        ({"allOf": [HAS_A], "unevaluatedProperties": False}, '{"a":1}', '{"b":1}', "grammar"),
        (ARRAY | {"prefixItems": [INTEGER], "additionalItems": True}, "[1]", '["a"]', "grammar"),
        (ARRAY | {"items": {"$recursiveRef": "#"}}, "[[]]", "[1]", "grammar"),
        (STRING | {"format": "date"}, '"2000-02-29"', '"1900-02-29"', "grammar"),
        (STRING | {"format": "colour", "maxLength": 1}, '"a"', '"ab"', "grammar"),
        (STRING | {"pattern": "^" + "a?" * 501 + "$"}, '"a"', '"b"', "`pattern`"),
        (OBJECT | {"properties": {f"p{n}": INTEGER for n in range(501)}}, '{"p0":1}', '{"p500":""}', "`type`"),
        (
            {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": ["b"]}]} for n in range(30)]},
            '{"b":1}',
            '{"a0":1}',
            "`anyOf`",
        ),
    ],
    ids=short,
)
def test_the_grammar_and_the_check_together_enforce_a_schema(schema, good, bad, words):
    before, constraint = json.dumps(schema), GRAMMARS.json_schema(schema)
    assert fault(constraint, good) == "" and words in fault(constraint, bad)
    assert json.dumps(schema) == before


def test_a_schema_too_costly_to_compile_is_outlined_and_checked(monkeypatch):
    monkeypatch.setattr(trials, "TRIAL_SECONDS", 0.3)
    names = {f"^k{n}_[a-z]+$": INTEGER for n in range(500)}
    constraint = GRAMMARS.json_schema(HAS_A | {"required": ["a"], "patternProperties": names})
    assert fault(constraint, "{}") == "grammar" and "`type`" in fault(constraint, '{"a":1,"k7_x":""}')


def test_compiling_is_stopped_at_its_memory_limit(monkeypatch):
    monkeypatch.setattr(isolation, "MOST_BYTES", 100 << 20)
    schema = with_properties(499) | {"minProperties": 1, "additionalProperties": False}
    with pytest.raises(RequestError, match="too complex to compile"):
        GRAMMARS.lark(f"start: %json {json.dumps(schema)}")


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
        (STRING | {"pattern": "^[a-z$"}, "`pattern` .* is not valid"),
        ({"$ref": "other.json"}, "nothing is fetched"),
        ({"uniqueItems": True, "not": {"$ref": "http://127.0.0.1:9/a.json"}}, "nothing is fetched"),
        (ARRAY | {"uniqueItems": "yes"}, "`uniqueItems` must be"),
        ({"$ref": "#/nope"}, "does not exist"),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "requires itself"),
        (ARRAY | {"minItems": 3, "maxItems": 2}, "minItems"),
        ({"title": "x" * 2**18}, "at most 262144 characters"),
        (json.loads('{"items":' * 101 + "{}" + "}" * 101), "at most 100 levels"),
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
    monkeypatch.setattr(cost, "SECONDS_PER_TOKEN", 0.002)
    monkeypatch.setattr(cost, "MOST_SAVED_SECONDS", 0.1)
    constraint = GRAMMARS.gbnf('root ::= x "!"\nx ::= x x x | x x "b" | "a" x "a" | "a" | ""')
    started = time.thread_time()
    with pytest.raises(RequestError, match=r"make it (simpler|less ambiguous)"):
        admits(constraint, "a" * 5000)
    assert time.thread_time() - started < 5
    assert admits(constraint.unshared(), "aa!")


@pytest.mark.parametrize(("seconds", "passes"), [(0.02, True), (0.04, False)])
def test_time_is_allowed_by_the_token(monkeypatch, seconds, passes):
    # Each token reads the clock around two calls.
    monkeypatch.setattr(constraint_module, "_QUICK_MASK_SECONDS", 1)
    monkeypatch.setattr(constraint_module, "time", SimpleNamespace(thread_time=itertools.count(0, seconds).__next__))
    constraint = replace(GRAMMARS.gbnf('root ::= "a"*'), is_heavy=False)
    assert admits(constraint, "a" * 20)
    if passes:
        assert admits(constraint, "a" * 200)
    else:
        with pytest.raises(RequestError, match=r"over 0\.05 s a token"):
            for _ in range(10):  # choices of one request, each of which would pass alone
                admits(constraint, "a" * 20)


@pytest.mark.slow
def test_a_request_that_fills_its_lexer_spoils_no_other():
    shared = GRAMMARS.gbnf('root ::= [ab]* "a" [ab]{30} "!"')
    chance = random.Random(0)
    with pytest.raises(RequestError, match="too many states"):
        admits(shared, "".join(chance.choices("ab", k=300_000)))
    assert admits(shared.unshared(), "a" * 31 + "!")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a thread's memory")
@pytest.mark.parametrize("is_own", [True, False])
def test_a_grammar_is_charged_only_for_its_own_memory(is_own):
    constraint = GRAMMARS.gbnf('root ::= "a"*')
    with mmap.mmap(-1, 16 << 20) as block:
        before = cost.touched_bytes()
        block[:: mmap.PAGESIZE] = bytes(len(block) // mmap.PAGESIZE)
        if is_own:
            constraint.cost.add_token(0, cost.touched_bytes() - before)
        assert admits(constraint, "aaa")
    assert (constraint.cost.size > 8 << 20) == is_own


@pytest.mark.parametrize("more", [{}, {"pattern": "^.0.[04]-|^2023-"}])
def test_a_date_is_a_day_that_exists(more):
    constraint = GRAMMARS.json_schema({"type": "string", "format": "date"} | more)
    good, bad = ["2023-02-28", "2024-02-29", "2000-02-29", "0004-01-01"], ["2023-02-29", "0000-01-01", "0000-02-29"]
    check(constraint, list(map(json.dumps, good)), list(map(json.dumps, bad)))
