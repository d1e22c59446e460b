"""The calls of Hermes, Qwen 2.5 and Qwen 3: <tool_call>{"name": "f", "arguments": {}}</tool_call>"""

from llmsrv.chat.calls.arguments.json_object import JsonObject
from llmsrv.chat.calls.formats import CallFormat, Frame, JsonKeys
from llmsrv.chat.calls.syntaxes.formatted import Formatted

CLOSER = "</tool_call>"
HERMES = CallFormat(JsonObject(), call_opener="<tool_call>\n", keys=JsonKeys(), call_closer=f"\n{CLOSER}")


class Hermes(Formatted):
    name = "hermes"

    def __init__(self, frame: Frame | None = None) -> None:
        super().__init__(self.name, HERMES, frame)
