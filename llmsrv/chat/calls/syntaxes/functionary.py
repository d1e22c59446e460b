"""Reads and enforces Functionary 3.2's replies, in which each part names its recipient: all\\nText>>>f\\n{"a": 1}

The prompt ends with the first >>>.
"""

from collections.abc import Collection, Mapping

from llmsrv.chat.calls.arguments.json_object import JsonObject
from llmsrv.chat.calls.formats import CallFormat
from llmsrv.chat.calls.lark import SPACE, Lark, literal
from llmsrv.chat.calls.plan import Opening, Plan
from llmsrv.chat.calls.reader import Reader, Reading
from llmsrv.chat.calls.reply import Reply
from llmsrv.chat.calls.reply_grammar import ReplyGrammar
from llmsrv.chat.calls.syntaxes.formatted import Formatted

_TO_USER = "all\n"
_FORMAT = CallFormat(JsonObject(), call_opener=">>>", after_name="\n")


class Functionary(Formatted):
    def __init__(self) -> None:
        super().__init__("functionary", _FORMAT)

    def read(self, reader: Reader, reply: Reply) -> Reading[None]:
        is_addressed = reply.plan.opening is Opening.CONTINUING or (yield from reader.skip(_TO_USER))
        if not is_addressed and (yield from reader.which(tuple(reply.plan.tools))):
            yield from reply.attempt(reader, self.read_calls(reader, reply, ""))
        yield from super().read(reader, reply)

    def text_grammar(self, lark: Lark, plan: Plan, names: Collection[str]) -> str | None:
        text = super().text_grammar(lark, plan, names)
        return text if plan.opening is Opening.CONTINUING else f"{literal(_TO_USER)} {text}"

    def forced_calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        call = lark.rule(self.calls(lark, arguments, parallel))
        return f"{call} ({SPACE} {lark.marker(self.opener)} {call})*" if parallel else call

    def grammar(self, lark: Lark, plan: Plan) -> str | None:
        arguments = self.all_arguments(lark, plan)
        entries = self.entries(lark, arguments, plan.parallel) if arguments else []
        choices = [self.forced_calls(lark, arguments, plan.parallel)] if arguments else []
        if plan.schema is not None:
            choices.append(f"{literal(_TO_USER)} {lark.json(plan.schema)}")
        elif not plan.must_call:
            text = ReplyGrammar(lark, plan, self.frame, entries).free()
            if plan.opening is Opening.CONTINUING:
                return text
            choices.append(f"{literal(_TO_USER)} {text}")
        return lark.choice(choices)
