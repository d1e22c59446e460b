"""Reads and enforces the calls of Hermes, Qwen 2.5 and Qwen 3: <tool_call>{"name": "f", "arguments": {}}</tool_call>"""

from collections.abc import Mapping

from llmsrv.chat.calls.lark import SPACE, Lark, either
from llmsrv.chat.calls.reader import Reader, Reading
from llmsrv.chat.calls.reply import Reply
from llmsrv.chat.calls.syntaxes.base import Syntax, json_call_head
from llmsrv.chat.calls.values import read_json_call

CLOSER = "</tool_call>"


class Hermes(Syntax):
    name = "hermes"
    signature = r'<tool_call>\s*\{"name": ?"probe"'
    opener = "<tool_call>"
    markers = (CLOSER,)

    def read_calls(self, reader: Reader, reply: Reply) -> Reading[None]:
        yield from read_json_call(reader, reply)
        yield from reader.skip_closer(CLOSER)

    def calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        call = either(f"{json_call_head(name, 'arguments')} {rule}" for name, rule in arguments.items())
        return f'{SPACE} {call} "}}" {SPACE} {lark.marker(CLOSER)}'
