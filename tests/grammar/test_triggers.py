"""A lazy grammar leaves the text free until a trigger, and holds it from the trigger's start."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from llmsrv.grammar.constraint import Gate
from llmsrv.grammar.grammars import Grammars
from llmsrv.grammar.triggers import Triggers
from llmsrv.system.errors import RequestError

PIECES = [*(bytes([byte]) for byte in range(256)), b"<end>", b"<tool>", b"so <", b"go>", b"go>x", b""]
END, TOOL, SO, GO, GO_X, PADDING = range(256, 262)
GRAMMARS = Grammars(SimpleNamespace(pieces=PIECES, control_ids=frozenset({END, TOOL}), end_ids=frozenset({END})))
DIGITS = list(b"0123456789")


def gate_after(tokens, grammar='root ::= "<go>" [0-9]', words=(b"<go>",), trigger_tokens=(), banned=()):
    constraint = replace(GRAMMARS.gbnf(grammar), triggers=Triggers(words, trigger_tokens, PIECES))
    gate = Gate(constraint, banned, frozenset({END}), len(PIECES))
    for token in tokens:
        assert not gate.accept(token)
        gate.prepare()
    return gate


def allowed(gate):
    return np.flatnonzero(np.unpackbits(gate.allowed.view(np.uint8), bitorder="little")).tolist()


def test_the_text_is_free_and_may_end_before_a_trigger():
    gate = gate_after(b"a <go", banned={7})
    assert allowed(gate) == [token for token in range(len(PIECES)) if token != 7]
    assert not gate.exhausted and not gate.may_defer(END) and gate.accept(END)


@pytest.mark.parametrize(
    "tokens", [b"<go>", b"a long way <<g<go>", [SO, GO], [SO, *b"go>"], [ord("<"), *[PADDING] * 9, GO]], ids=str
)
def test_a_word_starts_the_grammar_however_it_is_cut_into_tokens(tokens):
    assert allowed(gate_after(tokens)) == DIGITS
    assert allowed(gate_after([*tokens, DIGITS[0]])) == [END]


@pytest.mark.parametrize("grammar", ["root ::= <tool> [0-9]", 'root ::= "<tool>" [0-9]'])
@pytest.mark.parametrize("trigger", [{"words": [b"<tool>"]}, {"words": [], "trigger_tokens": [TOOL]}])
def test_a_control_token_starts_a_grammar_that_names_it_or_spells_it(grammar, trigger):
    assert allowed(gate_after([SO, TOOL], grammar, **trigger)) == DIGITS


def test_a_replay_finds_the_same_place():
    gate = gate_after([])
    gate.skip([SO, GO])
    assert allowed(gate) == DIGITS


def test_a_trigger_that_breaks_the_grammar_says_so():
    with pytest.raises(RequestError, match="does not admit a trigger"):
        gate_after([SO, GO_X])
