"""Keeps the text before an assistant's calls in the prompt, where the template would drop it or misplace it."""

import re
import secrets

from llmsrv.chat import history
from llmsrv.chat.conversation import Message
from llmsrv.chat.turn_traits import TurnTraits


class Preambles:
    """Takes the preambles out of one request's messages, and puts each where this template has room for it."""

    def __init__(self, traits: TurnTraits) -> None:
        self._traits = traits
        self._mark = f"text{secrets.token_hex(8)}"
        self._texts: list[str] = []

    def moved(self, messages: list[Message]) -> list[Message]:
        traits = self._traits
        if traits.preambles:
            return messages
        answers = (
            place for place, each in enumerate(messages) if each["role"] == "assistant" and "tool_calls" not in each
        )
        last_answer = max(answers, default=-1)
        result: list[Message] = []
        for place, message in enumerate(messages):
            if "tool_calls" not in message or not message["content"]:
                result.append(message)
            elif traits.call_start:
                result.append(self._marked(message))
            elif traits.old_call_reasoning or (traits.call_reasoning and place > last_answer):
                result += history.with_preambles_as_reasoning([message])
            else:
                result += {"role": "assistant", "content": message["content"]}, message | {"content": ""}
        return result

    def put_back(self, prompt: str) -> str:
        """Writes each text before the call whose name carries its mark, which is where the model wrote it."""
        if not self._texts:
            return prompt
        start = self._traits.call_start
        mark = rf"{self._mark}n(\d+)n"
        prompt = re.sub(re.escape(start) + mark, lambda found: self._texts[int(found[1])] + start, prompt)
        return re.sub(mark, "", prompt)  # a result may repeat the name

    def _marked(self, message: Message) -> Message:
        first, *others = message["tool_calls"]
        function = first["function"] | {"name": f"{self._mark}n{len(self._texts)}n{first['function']['name']}"}
        self._texts.append(message["content"])
        return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
