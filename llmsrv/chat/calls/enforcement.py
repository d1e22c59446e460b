"""Holds a reply to its plan: by a grammar as far as one can, and for the rest by checking finished values."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from llmsrv.chat.calls.lark import Lark, UnenforceableError, problem_with
from llmsrv.chat.calls.plan import Plan
from llmsrv.chat.calls.syntaxes.base import Syntax
from llmsrv.chat.calls.watch import Checks, ReplyWatch
from llmsrv.chat.conversation import Schema
from llmsrv.grammar.schema.fit import Fit, fit_schema
from llmsrv.grammar.schema.plain_form import plain_form
from llmsrv.grammar.schema.relax import outline
from llmsrv.grammar.trials import OutOfTimeError, Trials
from llmsrv.grammar.watch import NewWatch
from llmsrv.system.errors import RequestError

_OUTLINE_DEPTHS = (4, 1, 0)  # for tools that are together too long for one grammar


class Enforcement(NamedTuple):
    plan: Plan  # with the schemas that the grammar holds
    grammar: str | None
    watch: NewWatch | None


def enforce(syntax: Syntax, plan: Plan, special_tokens: Mapping[str, int]) -> Enforcement:
    """Builds a plan's grammar and checks. Raises RequestError for a schema that is invalid, too long or empty."""
    if not plan.tools and plan.schema is None:
        return Enforcement(plan, None, None)
    trials = Trials()
    answer = None
    if plan.schema is not None:
        with _blaming("the JSON Schema of the response"):
            answer = fit_schema(plan.schema, lambda each: problem_with(lambda lark: lark.json(each), trials), trials)
    for tools in _ever_smaller_tools(syntax, plan, trials):
        held = replace(plan, tools={name: fit.held for name, fit in tools.items()}, schema=answer and answer.held)
        lark = Lark(special_tokens)
        try:
            start = syntax.grammar(lark, held)
        except UnenforceableError as error:
            problem = str(error)
            continue
        except RecursionError:
            problem = "they are nested too deeply"
            continue
        checks = Checks(
            always=frozenset(name for name, fit in tools.items() if fit.needs_check or syntax.may_misread(fit.held)),
            held_head=syntax.held_head(plan) if tools else None,
            tools=plan.tools,
            answer=json.dumps(plan.schema) if answer and answer.needs_check else None,
        )
        watch = partial(ReplyWatch, syntax, held, checks) if checks.is_needed else None
        return Enforcement(held, None if start is None else lark.source(start), watch)
    raise RequestError(f"`tools` cannot be enforced ({problem}); send fewer or smaller ones")


def _ever_smaller_tools(syntax: Syntax, plan: Plan, trials: Trials) -> Iterator[dict[str, Fit]]:
    def problem(schema: Schema) -> str:
        return syntax.problem_with(schema, trials)

    def part_problem(part: Schema) -> str:
        return problem({"type": "object", "properties": {"a": part}, "required": ["a"]})

    def fitted(depth: int | None) -> Iterator[tuple[str, Fit]]:
        for name, schema in plan.tools.items():
            with _blaming(f"the parameters of tool `{name}`"):
                if depth is not None:
                    schema = outline(plain_form(schema), depth)
                held, needs_check = fit_schema(schema, problem, trials, part_problem)
            yield name, Fit(held, needs_check or depth is not None)

    for depth in (None, *_OUTLINE_DEPTHS):
        yield dict(fitted(depth))


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except OutOfTimeError:
        raise
    except RequestError as error:
        raise RequestError(f"{subject} cannot be enforced: {error}") from None
