"""Translates llama.cpp's grammar notation to llguidance's Lark without changing the language.

This is written by hand because llguidance's own converter failed six of eight hard grammars, such as
`root ::= [a-z]+ "s"` split over two rules: llguidance's lexer is greedy and never backs up. See `lexemes`.
"""

from collections.abc import Sequence

from llmsrv.grammar.gbnf.lark import Lark, write_lark
from llmsrv.grammar.gbnf.lexemes import choose_lexemes
from llmsrv.grammar.gbnf.nodes import Budget, OverBudgetError
from llmsrv.grammar.gbnf.parse import parse
from llmsrv.grammar.gbnf.simplify import simplify
from llmsrv.system.errors import RequestError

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
