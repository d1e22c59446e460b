"""Translates llama.cpp's grammar notation to llguidance's Lark without changing the language."""

from collections.abc import Sequence

from llmsrv.engine.gbnf.lark import Lark, write_lark
from llmsrv.engine.gbnf.lexemes import choose_lexemes
from llmsrv.engine.gbnf.nodes import Budget, OverBudgetError
from llmsrv.engine.gbnf.parse import parse
from llmsrv.engine.gbnf.simplify import simplify
from llmsrv.errors import RequestError

_STEPS = 1_000_000  # about a second


def gbnf_to_lark(text: str, pieces: Sequence[bytes], end_ids: frozenset[int]) -> Lark:
    try:
        rules = simplify(parse(text, pieces, end_ids), Budget(_STEPS))
    except OverBudgetError:
        raise RequestError("the grammar is too complex; use fewer rules") from None
    try:
        return write_lark(choose_lexemes(rules, Budget(_STEPS)))
    except OverBudgetError:
        return write_lark(rules)  # a character to a lexeme is slow, but always right
