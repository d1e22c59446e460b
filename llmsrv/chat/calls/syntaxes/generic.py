"""Gives tools to a template without them: the system prompt teaches Hermes's syntax, and the history uses it.

Small models are sensitive to this wording. Measure any change to it with `benchmarks/tool_calls.py`.
"""

import json
import re
from collections.abc import Mapping, Sequence

from llmsrv.chat.calls.lark import Lark
from llmsrv.chat.calls.syntaxes.hermes import CLOSER, Hermes
from llmsrv.chat.conversation import Message, Tool
from llmsrv.chat.marking import marked

_FENCES = re.compile("`{3,}")


class Generic(Hermes):
    name = "generic"

    def instructions(self, tools: Sequence[Tool]) -> str:
        each = ({"name": tool.name, "description": tool.description, "parameters": tool.parameters} for tool in tools)
        listed = [{"type": "function", "function": function} for function in each]
        example = self._written({"name": "tool_name", "arguments": {"argument1": "value1"}})
        return (
            "You have access to the following tools:\n"
            f"{marked('<tools>')}{json.dumps(listed, ensure_ascii=False)}{marked('</tools>')}\n\n"
            "When the user asks for something that one of these tools does, you MUST call it, in this format and with "
            f"no other text:\n{example}\n\n"
            "For everything else, such as facts, explanations, advice, writing and small talk, the tools are useless. "
            "Then you are a helpful AI assistant, and answer in plain sentences from your own knowledge."
        )

    def adapt(self, messages: list[Message]) -> list[Message]:
        result: list[Message] = []
        answers: list[str] = []
        for place, message in enumerate(messages):
            if message["role"] == "tool":
                answers.append(_written_result(message))
                if place + 1 == len(messages) or messages[place + 1]["role"] != "tool":
                    result.append({"role": "user", "content": "\n".join(answers)})
                    answers = []
            elif "tool_calls" in message:
                parts = [message["content"], *(self._written(call["function"]) for call in message["tool_calls"])]
                kept = {key: value for key, value in message.items() if key != "tool_calls"}
                result.append(kept | {"content": "\n".join(part for part in parts if part)})
            else:
                result.append(message)
        return result

    def forced_calls(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        # A model not trained on tools, and allowed nothing but calls, repeats one until its context is full.
        return super().forced_calls(lark, arguments, parallel=False)

    def _written(self, call: object) -> str:
        return f"{marked(self.opener)}\n{json.dumps(call, ensure_ascii=False)}\n{marked(CLOSER)}"


def _written_result(message: Message) -> str:
    """Puts a result in a fence that it cannot close. A small model would copy a tag, and make up results of its own."""
    fence = "`" + max(_FENCES.findall(message["content"]), key=len, default="``")
    source = f"The tool {message['name']}" if "name" in message else "A tool"
    return f"{source} returned:\n{fence}\n{message['content']}\n{fence}"
