"""Turns a reply's updates into what Ollama's replies hold: text, thinking, whole calls and log-probabilities."""

from dataclasses import dataclass, field

import msgspec

from llmsrv.chat.conversation import CallArguments, CallStart, Content, Reasoning
from llmsrv.engine.request import Finished, Request, Token
from llmsrv.formats.tokenizer.tokenizer import Tokenizer
from llmsrv.http.api.chat_output import ChoiceReader
from llmsrv.http.api.chats import ChatJob
from llmsrv.http.api.logprobs import Entry, TextLogprobs
from llmsrv.http.caller import caller
from llmsrv.http.responses import Json
from llmsrv.system.fast_json import orjson


@dataclass
class Output:
    """What one update adds to a reply."""

    content: str = ""
    thinking: str = ""
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Entry] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.content or self.thinking or self.calls or self.logprobs)


class TextOutput:
    """Reads a reply to a prompt that no template made."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._streamed = request.stream
        self._logprobs = None if request.logprobs is None else TextLogprobs(request, tokenizer, caller().account)

    @property
    def held_bytes(self) -> int:
        return self._logprobs.places.held_bytes if self._logprobs else 0

    def read(self, update: Token | Finished) -> Output:
        text = "" if self._streamed and isinstance(update, Finished) else update.text
        return Output(text, logprobs=self._logprobs.entries(update) if self._logprobs else [])


class ChatOutput:
    """Reads a chat's reply. A call waits until it is whole, since its arguments are sent as an object."""

    def __init__(self, job: ChatJob) -> None:
        self._reader = ChoiceReader(job)
        self._call: CallStart | None = None
        self._arguments: list[str] = []

    @property
    def held_bytes(self) -> int:
        return self._reader.held_bytes

    def read(self, update: Token | Finished) -> Output:
        output = Output()
        texts: dict[type, list[str]] = {Content: [], Reasoning: []}
        for delta, entries in self._reader.read_scored(update):
            output.logprobs += entries
            if isinstance(delta, CallArguments):
                self._arguments.append(delta.text)
            elif isinstance(delta, CallStart):
                output.calls += self._end_call()
                self._call = delta
            elif delta.text:
                output.calls += self._end_call()
                texts[type(delta)].append(delta.text)
        if isinstance(update, Finished):
            output.calls += self._end_call()
        output.content, output.thinking = "".join(texts[Content]), "".join(texts[Reasoning])
        return output

    def _end_call(self) -> list[Json]:
        """Gives the open call, unless it was cut short."""
        call, text = self._call, "".join(self._arguments)
        self._call, self._arguments = None, []
        if call is None:
            return []
        try:
            arguments = orjson.Fragment(msgspec.json.format(text, indent=-1))  # on one line, with its numbers' digits
        except (msgspec.DecodeError, RecursionError):
            return []
        return [{"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": arguments}}]
