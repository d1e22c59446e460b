"""Reads and enforces Mistral Nemo's calls: [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "a1b2c3d4e"}]"""

import hashlib
from collections.abc import Mapping

from llmsrv.chat.calls.lark import COMMA, SPACE, TEXT, Lark, either
from llmsrv.chat.calls.reader import Reader, Reading
from llmsrv.chat.calls.reply import Reply
from llmsrv.chat.calls.syntaxes.base import Syntax, json_call_head
from llmsrv.chat.calls.values import read_json_call
from llmsrv.chat.conversation import Message


class Mistral(Syntax):
    name = "mistral"
    signature = r'\[TOOL_CALLS\] ?\[\{"name": "probe"'
    opener = "[TOOL_CALLS]"
    id_length = 9

    def adapt(self, messages: list[Message]) -> list[Message]:
        return [self._with_short_ids(message) for message in messages]

    def _with_short_ids(self, message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [call | {"id": self._short(call["id"])} for call in message["tool_calls"]]}
        if message["role"] == "tool":
            return message | {"tool_call_id": self._short(message.get("tool_call_id", ""))}
        return message

    def _short(self, call_id: str) -> str:
        """Hashes an id of another form, so that a call matches its result and the next request has the same prefix."""
        if len(call_id) == self.id_length and call_id.isascii() and call_id.isalnum():
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[: self.id_length]

    def read_calls(self, reader: Reader, reply: Reply) -> Reading[None]:
        yield from reader.expect("[")
        more = True
        while more:
            yield from read_json_call(reader, reply)
            yield from reader.space()
            more = yield from reader.skip(",")
        yield from reader.skip("]")

    def calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        heads = either(f"{json_call_head(name, 'arguments')} {rule}" for name, rule in arguments.items())
        call = lark.rule(f'{heads} /, ?"id": ?"[a-zA-Z0-9]{{{self.id_length}}}"/? "}}"')
        return f'{SPACE} "[" {call} {f"({COMMA} {call})*" if parallel else ""} "]"'

    def forced_calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        return f"{lark.marker(self.opener)} {self.calls(lark, arguments, parallel)}"

    def free_calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        return f"{lark.through(self.opener)} {self.calls(lark, arguments, parallel)} | {TEXT}"
