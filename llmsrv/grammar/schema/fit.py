"""Finds the most of a JSON Schema that a grammar can hold. What it cannot is checked on the finished value."""

import json
from collections.abc import Callable
from typing import NamedTuple

from llmsrv.grammar.schema.grammar_text import NO_VALUE, own_copy
from llmsrv.grammar.schema.lark_strings import take_grammars
from llmsrv.grammar.schema.plain_form import plain_form
from llmsrv.grammar.schema.references import Schema
from llmsrv.grammar.schema.relax import COARSER_STEPS, coarser, drop_what_no_grammar_holds, loosen_scalars, outline
from llmsrv.grammar.schema.walk import nodes_of
from llmsrv.grammar.trials import Trials
from llmsrv.system.errors import RequestError

_OUTLINE_DEPTHS = (4, 2, 1, 0)

Problem = Callable[[Schema], str]  # says why a grammar cannot hold a schema, or nothing if it can


class Fit(NamedTuple):
    held: Schema
    needs_check: bool


def fit_schema(schema: object, problem: Problem, trials: Trials, part_problem: Problem | None = None) -> Fit:
    """Fits a schema to a grammar. Raises RequestError for one that is not valid, is too long, or admits no value.

    `part_problem` is for a string or number within the schema, if that is written otherwise than the whole.
    """
    given = own_copy(schema)
    if grammars := take_grammars(given):
        for grammar in grammars:
            if found := trials.compile(grammar):
                raise RequestError(f"its Lark grammar is not valid ({found}); correct it")
        return Fit(fit_schema(given, problem, trials, part_problem).held, needs_check=True)
    if not problem(given):
        return Fit(given, needs_check=False)
    root = plain_form(given)
    _check_patterns(root, trials)
    is_exact = drop_what_no_grammar_holds(root)
    if not (found := problem(root)):
        return Fit(root, needs_check=not is_exact)
    if NO_VALUE in found:
        raise RequestError(found)

    def part_holds(part: Schema) -> bool:
        found = (part_problem or problem)(part)
        return not found or NO_VALUE in found

    loosen_scalars(root, part_holds)
    if not (found := problem(root)):
        return Fit(root, needs_check=True)
    if NO_VALUE in found:
        raise RequestError(found)
    return Fit(_coarsened(root, problem), needs_check=True)


def _check_patterns(root: Schema, trials: Trials) -> None:
    for node in nodes_of(root):
        for pattern in filter(None, (node.get("pattern"), *node.get("patternProperties", ()))):
            if problem := trials.pattern(pattern):
                raise RequestError(f"the `pattern` {json.dumps(pattern[:60])} is not valid ({problem}); correct it")


def _coarsened(root: Schema, problem: Problem) -> Schema:
    steps = [step for step in COARSER_STEPS if coarser(root, [step]) != root]
    if steps and not problem(coarser(root, steps)):
        for step in reversed(list(steps)):
            if (others := [each for each in steps if each is not step]) and not problem(coarser(root, others)):
                steps = others
        return coarser(root, steps)
    for depth in _OUTLINE_DEPTHS:
        if not (found := problem(held := outline(root, depth))):
            return held
    raise RequestError(found)
