"""Arguments may come in any order, but the required ones must come, and none twice."""

from itertools import permutations

import pytest

from llmsrv.chat.conversation import Tool
from tests.chat.cases import SIGNATURES, accepts, prepare, understood, written
from tests.chat.test_checked_values import faults

pytestmark = pytest.mark.parametrize("syntax", SIGNATURES)
WHOLE = {"type": "integer"}
THREE = {"type": "object", "properties": {"ka": WHOLE, "kb": WHOLE, "kc": WHOLE}, "required": ["kb"]}


def calling(syntax, schema):
    return prepare(syntax, tools=(Tool("f", "", schema),))


def in_order(syntax, arguments):
    """Writes a call. The keys have digits in front until then, since some writers sort them."""
    text = written(syntax, ("f", arguments))
    for digit in "0123":
        text = text.replace(f"{digit}k", "k")
    return text


@pytest.mark.parametrize("is_nested", [False, True])
def test_every_order_and_no_repeat(syntax, is_nested):
    nested = {"properties": {"all": {"type": "array", "items": {"$ref": "#/$defs/three"}}}, "$defs": {"three": THREE}}
    prepared = calling(syntax, nested if is_nested else THREE)
    orders = [order for count in range(4) for order in permutations(["ka", "kb", "kc"], count)]
    for order in [*orders, ("kb", "kb"), ("ka", "kb", "ka")]:
        members = {f"{place}{key}": 1 for place, key in enumerate(order)}
        text = in_order(syntax, {"all": [members]} if is_nested else members)
        assert accepts(prepared, text) == ("kb" in order and order in orders), order
    assert prepared.watch is None or syntax == "llama3"


def test_a_tool_with_more_parameters_than_the_grammar_counts_is_checked(syntax):
    names = [f"k{number:03}" for number in range(150)]
    prepared = calling(syntax, {"properties": dict.fromkeys(names, WHOLE), "required": names[:70]})
    arguments = dict.fromkeys(reversed(names), 1)
    text = written(syntax, ("f", arguments))
    assert accepts(prepared, text) and not faults(prepared, text)
    assert understood(prepared, text)[2] == [("f", arguments)]
    assert not accepts(prepared, text.replace("k000", "k149"))
    assert faults(prepared, text.replace("k148", "k149")) == ["has a property twice"]
    del arguments["k069"]
    assert faults(prepared, written(syntax, ("f", arguments))) == ["breaks `required` at $"]
