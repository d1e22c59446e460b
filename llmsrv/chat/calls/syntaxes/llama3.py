"""Reads and enforces Llama 3.1 to 3.3's calls, which are the whole reply: {"name": "f", "parameters": {"a": 1}}"""

import re
from collections.abc import Collection, Mapping

from llmsrv.chat.calls.arguments.rules import JsonRules
from llmsrv.chat.calls.formats import Frame, JsonKeys
from llmsrv.chat.calls.json_calls import json_call_grammar, read_json_call
from llmsrv.chat.calls.lark import COLON, COMMA, TEXT, Lark, either, literal
from llmsrv.chat.calls.plan import Plan
from llmsrv.chat.calls.reader import Reader, Reading
from llmsrv.chat.calls.reply import Reply
from llmsrv.chat.calls.reply_grammar import ReplyGrammar
from llmsrv.chat.calls.rewrites import Rewrites
from llmsrv.chat.calls.syntaxes.base import NO_HEAD, Syntax
from llmsrv.chat.calls.text_only import text_only
from llmsrv.chat.calls.values import quoted

_KEYS = JsonKeys(arguments="parameters")
_USUAL_HEAD = re.compile(r'(<\|python_tag\|>)?[ \n]*\{[ \n]*"name": ?"[^"\\]*", ?"parameters":')


class Llama3(Syntax):
    name = "llama3"
    opener = "<|python_tag|>"  # optional
    parallel = False

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame, Rewrites(single_calls=True))

    def read_bare_call(self, reader: Reader, reply: Reply) -> Reading[None]:
        yield from reader.skip(self.opener)
        yield from reply.attempt(reader, read_json_call(reader, reply, _KEYS))

    def held_head(self, plan: Plan) -> re.Pattern[str] | None:
        if plan.must_call:
            return None
        return _USUAL_HEAD if plan.schema is None else NO_HEAD

    def text_grammar(self, lark: Lark, plan: Plan, names: Collection[str]) -> str | None:
        return text_only(lark, self.frame, [self.opener], names, start="{")

    def forced_calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        return f"{lark.marker(self.opener)}? {json_call_grammar(lark, arguments, _KEYS, JsonRules)}"

    def free_calls(self, grammar: ReplyGrammar, arguments: Mapping[str, str]) -> str:
        # An answer may be JSON too, so it is a call only once it has named a tool and opened its parameters.
        lark, choices = grammar.lark, [TEXT]
        for name, rule in arguments.items():
            head = rf'{literal(self.opener)}? /\s*\{{\s*"name"/ {COLON} {literal(quoted(name))} {COMMA} /"parameters":/'
            choices.append(f'{lark.rule(head, lazy=True)} " "? {rule} "}}"')
        return f"{lark.marker(self.opener)}? {either(choices)}"
