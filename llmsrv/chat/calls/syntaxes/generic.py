"""Gives tools to a template without them: the system prompt teaches Hermes's syntax, and the history uses it."""

import json
from collections.abc import Mapping, Sequence

from llmsrv.chat.calls.lark import Lark
from llmsrv.chat.calls.syntaxes.hermes import CLOSER, Hermes
from llmsrv.chat.conversation import Message, Tool
from llmsrv.chat.marking import marked

_RESULT, _RESULT_END = marked("<tool_response>"), marked("</tool_response>")


class Generic(Hermes):
    name = "generic"

    def instructions(self, tools: Sequence[Tool]) -> str:
        listed = [{"name": tool.name, "description": tool.description, "parameters": tool.parameters} for tool in tools]
        return "\n".join(
            [
                "You can use these tools. The parameters of each are given as a JSON Schema.",
                *(json.dumps(entry, ensure_ascii=False) for entry in listed),
                "",
                "To use one, write its name and arguments as JSON, in this form:",
                self._written({"name": "the tool's name", "arguments": {"a parameter": "its value"}}),
                f"Then stop. The result will come back between {_RESULT} and {_RESULT_END}.",
                "If you need no tool, answer as usual.",
            ]
        )

    def adapt(self, messages: list[Message]) -> list[Message]:
        result: list[Message] = []
        answers: list[str] = []
        for place, message in enumerate(messages):
            if message["role"] == "tool":
                answers.append(f"{_RESULT}\n{message['content']}\n{_RESULT_END}")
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
