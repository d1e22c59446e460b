"""Reads and enforces a call that is one JSON object, such as {"name": "f", "arguments": {"a": 1}}."""

import json
from collections.abc import Mapping

from llmsrv.chat.calls.arguments.rules import JsonRules
from llmsrv.chat.calls.formats import JsonKeys
from llmsrv.chat.calls.lark import ANY_WORD, COLON, Lark, literal
from llmsrv.chat.calls.reader import MalformedError, Reader, Reading
from llmsrv.chat.calls.reply import Reply
from llmsrv.chat.calls.values import JSON, quoted, read_object, read_value


def read_json_call(reader: Reader, reply: Reply, keys: JsonKeys) -> Reading[None]:
    """Reads the object's members in any order."""
    yield from reader.expect("{")
    has_arguments, more = False, True
    while more:
        key = yield from _read_text(reader)
        yield from reader.expect(":")
        if not keys.name:
            reply.name_call(key)
            yield from read_object(reader, reply.arguments)
        elif key == keys.name:
            reply.name_call((yield from _read_text(reader)))
        elif key in (keys.arguments, "arguments", "parameters") and not has_arguments:
            has_arguments = True
            yield from read_object(reader, reply.arguments)
        elif key in (keys.id or "id", "type"):
            yield from read_value(reader, lambda text: None)
        else:
            raise MalformedError
        yield from reader.space()
        more = yield from reader.skip(",")
    yield from reader.expect("}")
    reply.end_call()


def _read_text(reader: Reader) -> Reading[str]:
    pieces: list[str] = []
    yield from JSON.read_string(reader, pieces.append)
    return str(json.loads("".join(pieces)))


def json_call_grammar(lark: Lark, arguments: Mapping[str, str], keys: JsonKeys, rules: type[JsonRules]) -> str:
    """Writes the members in the template's order, and in the lexemes that %json would use."""

    def text(value: str) -> str:
        return literal(quoted(value))

    comma, (opener, closer) = rules.comma, rules.braces
    if not keys.name:
        return f"{opener} {lark.choice(f'{text(name)} {COLON} {rule}' for name, rule in arguments.items())} {closer}"
    between = f"{comma} {text(keys.arguments)} {COLON}"
    tools = lark.choice(f"{text(name)} {between} {rule}" for name, rule in arguments.items())
    members = f"{text(keys.name)} {COLON} {tools}"
    if keys.id:
        call_id = f"{text(keys.id)} {COLON} " + lark.terminal(f'"\\"" {ANY_WORD} "\\"" | /[0-9]{{1,9}}/')
        members = f"({call_id} {comma})? {members}" if keys.is_id_first else f"{members} ({comma} {call_id})?"
    return f"{opener} {members} {closer}"
