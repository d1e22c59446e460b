"""Reads and enforces Llama 3.1 to 3.3's calls, which are the whole reply: {"name": "f", "parameters": {"a": 1}}"""

import re
from collections.abc import Mapping

from llmsrv.chat import history
from llmsrv.chat.calls.lark import COLON, COMMA, TEXT, Lark, either, literal
from llmsrv.chat.calls.plan import Plan
from llmsrv.chat.calls.reader import Reader, Reading
from llmsrv.chat.calls.reply import Reply
from llmsrv.chat.calls.syntaxes.base import NO_HEAD, Syntax, json_call_head
from llmsrv.chat.calls.values import quoted, read_json_call
from llmsrv.chat.conversation import Message

_USUAL_HEAD = re.compile(r'(<\|python_tag\|>)?[ \n]*\{[ \n]*"name": ?"[^"\\]*", ?"parameters":')


class Llama3(Syntax):
    name = "llama3"
    signature = r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "probe", "parameters"'
    opener = "<|python_tag|>"  # optional
    parallel = False

    def adapt(self, messages: list[Message]) -> list[Message]:
        return history.with_single_calls(messages)

    def read_answer(self, reader: Reader, reply: Reply) -> Reading[None]:
        yield from reader.skip(self.opener)
        yield from reply.attempt(reader, self.read_calls(reader, reply))

    def read_calls(self, reader: Reader, reply: Reply) -> Reading[None]:
        return read_json_call(reader, reply)

    def held_head(self, plan: Plan) -> re.Pattern[str] | None:
        if plan.must_call:
            return None
        return _USUAL_HEAD if plan.schema is None else NO_HEAD

    def calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        return either(f'{json_call_head(name, "parameters")} {rule} "}}"' for name, rule in arguments.items())

    def forced_calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        return f"{lark.marker(self.opener)}? {self.calls(lark, arguments, parallel)}"

    def free_calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        # An answer may be JSON too, so it is a call only once it has named a tool and opened its parameters.
        choices = [TEXT]
        for name, rule in arguments.items():
            head = rf'{literal(self.opener)}? /\s*\{{\s*"name"/ {COLON} {literal(quoted(name))} {COMMA} /"parameters":/'
            choices.append(f'{lark.rule(head, lazy=True)} " "? {rule} "}}"')
        return f"{lark.marker(self.opener)}? {either(choices)}"
