"""Tries an inferred syntax on what its template writes, with the parser and the grammar that replies get."""

import json
from typing import Any

from llmsrv.chat.calls.inference.call_formats import ARGUMENTS, Turns
from llmsrv.chat.calls.inference.differences import NotInferredError
from llmsrv.chat.calls.inference.probes import KEY, NAME, OTHER_KEY, OTHER_NAME, TEXT, call, said
from llmsrv.chat.calls.lark import Lark, UnenforceableError
from llmsrv.chat.calls.plan import Opening, Plan
from llmsrv.chat.calls.reply import ReplyParser
from llmsrv.chat.calls.shapes import type_of
from llmsrv.chat.calls.syntaxes.base import Syntax
from llmsrv.chat.conversation import assemble

_AWKWARD = {
    "whole": -12,
    OTHER_KEY: "12",
    KEY: ' a "b" \\ é <i>it\'s</i> &\n\t{c: [1]}\n',
    "real": 2.5,
    "truth": True,
    "nothing": None,
    "list": [1, "two", False, None, [], {"k": "v"}],
    "map": {"z": {"y": [0.5]}, "a": ""},
}
_PROPERTIES = {name: {"type": type_of(value)} for name, value in _AWKWARD.items()}
_TOOLS = {name: {"type": "object", "properties": _PROPERTIES} for name in (NAME, OTHER_NAME)}


def check_round_trip(syntax: Syntax, turns: Turns) -> None:
    """Raises NotInferredError unless each call parses back to its arguments, and passes the grammar."""
    from llmsrv.grammar.compiler import byte_trie, new_matcher  # a model without calls need not pay for the import

    plan = Plan(_TOOLS, False, syntax.parallel, None, Opening.ANSWERING, False, "auto")
    lark = Lark({})
    try:
        start = new_matcher(byte_trie(), lark.source(syntax.grammar(lark, plan) or ""))
    except UnenforceableError as error:
        raise NotInferredError(str(error)) from None
    trials: list[tuple[str, list[tuple[str, dict[str, Any]]]]] = [
        ("", [(NAME, _AWKWARD)]),
        ("", [(NAME, {})]),
        (TEXT if turns.has_preambles(syntax.opener) else "", [(NAME, ARGUMENTS)]),
    ]
    if syntax.parallel:
        trials.append(("", [(NAME, ARGUMENTS), (OTHER_NAME, {"whole": 1})]))
    for content, calls in trials:
        text = turns.calls(said(content, *(call(*each) for each in calls)))
        if _parsed(syntax, plan, text) != (content, calls):
            raise NotInferredError("a call that it writes does not parse back")
        matcher = start.deep_copy()
        if not (matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()):
            raise NotInferredError("a call that it writes does not pass the grammar")


def _parsed(syntax: Syntax, plan: Plan, text: str) -> tuple[str, list[tuple[str, Any]]] | None:
    parser = ReplyParser(syntax.read, plan, syntax.id_length)
    answer = assemble([*parser.feed(text), *parser.finish()])
    try:
        return answer.content, [(each.name, json.loads(each.arguments)) for each in answer.calls]
    except ValueError:
        return None
