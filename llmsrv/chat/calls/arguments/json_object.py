"""Reads and enforces arguments that are a JSON object."""

import json
from dataclasses import dataclass
from typing import Any

from llmsrv.chat.calls.arguments.base import Arguments
from llmsrv.chat.calls.arguments.rules import IndentedJsonRules, JsonRules
from llmsrv.chat.calls.lark import Lark
from llmsrv.chat.calls.reader import Emit, Reader, Reading
from llmsrv.chat.calls.shapes import closed
from llmsrv.chat.calls.values import read_object
from llmsrv.chat.conversation import Schema


@dataclass(frozen=True)
class JsonObject(Arguments):
    is_indented: bool = False

    @property
    def rules(self) -> type[JsonRules]:
        return IndentedJsonRules if self.is_indented else JsonRules

    def read(self, reader: Reader, schema: Schema, emit: Emit, closer: str) -> Reading[None]:
        return read_object(reader, emit)

    def grammar(self, lark: Lark, schema: Schema) -> str:
        root = closed(schema)
        return self.rules(lark, root).value(root)

    def written(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)
