"""Turns what a syntax finds in a reply into deltas."""

import secrets
import string
from collections.abc import Callable

from llmsrv.chat.calls.plan import Opening, Plan
from llmsrv.chat.calls.reader import Emit, MalformedError, Reader, Reading
from llmsrv.chat.conversation import CallArguments, CallStart, Content, Delta, Reasoning, Schema

# A delta cannot be taken back. A call is held until it is whole or its arguments are longer than this, so that a short
# broken one can still come back as text.
HELD_ARGUMENTS = 200

_ID_ALPHABET = string.ascii_letters + string.digits


class _Trimmer:
    """Passes text on, keeping white space back until more text follows it."""

    def __init__(self, emit: Emit) -> None:
        self.started = False
        self._emit = emit
        self._space: list[str] = []

    def add(self, text: str, *, trim_start: bool) -> None:
        if trim_start and not self.started:
            self._space.clear()
            text = text.lstrip()
        if body := text.rstrip():
            self.started = True
            self.flush(body)
        self._space.append(text[len(body) :])

    def flush(self, text: str = "") -> None:
        if text := "".join(self._space) + text:
            self._emit(text)
        self._space.clear()


class Reply:
    def __init__(self, plan: Plan, id_length: int) -> None:
        self.plan = plan
        self.is_reasoning = plan.opening is Opening.THINKING
        self._id_length = id_length
        self._deltas: list[Delta] = []
        self._content = _Trimmer(lambda text: self._deltas.append(Content(text)))
        self._reasoning = _Trimmer(lambda text: self._deltas.append(Reasoning(text)))
        self._inline = plan.reasoning_format in ("none", "deepseek-legacy")
        self._trim_start = plan.opening is Opening.ANSWERING or plan.schema is not None
        self._calls = 0
        self._name: str | None = None
        self._held: list[str] | None = []  # None once the call has been announced
        self._held_length = 0

    def drain(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def close(self) -> None:
        if not self._calls:
            self._content.flush()

    def content(self, text: str) -> None:
        if self.plan.tools or (self._trim_start and not self._content.started):
            self._content.add(text, trim_start=self._trim_start)
            if not self.plan.tools:
                self._content.flush()
        elif text:
            self._deltas.append(Content(text))

    def read_thought(self, reader: Reader, closer: str) -> Reading[None]:
        if self._inline:
            self.content("<think>")
        if self._reasoning.started:
            self._reasoning.add("\n", trim_start=True)
        self.is_reasoning = True
        self.is_reasoning = not (yield from reader.until(closer, self._thought))
        if (yield from reader.skip(closer)) and self._inline:
            self.content("</think>")
        self._trim_start = not self._inline

    def _thought(self, text: str) -> None:
        if self.plan.reasoning_format != "none":
            self._reasoning.add(text, trim_start=True)
        if self._inline:
            self.content(text)

    def attempt(self, reader: Reader, calls: Reading[None], consumed: str = "") -> Reading[None]:
        """Runs `calls`. If it fails, what it read since its last whole call, after `consumed`, becomes content."""
        reader.transcript = transcript = [consumed]
        try:
            yield from calls
        except MalformedError:
            if self._held is not None:
                self.content("".join(transcript))
        reader.transcript = None
        self._name, self._held, self._held_length = None, [], 0

    def name_call(self, name: str) -> Schema:
        """Names the tool of the current call, and returns the schema of its arguments."""
        if name not in self.plan.tools or self._name is not None or (self._calls and not self.plan.parallel):
            raise MalformedError
        self._name = name
        return self.plan.tools[name]

    def arguments(self, text: str) -> None:
        if self._held is not None:
            self._held.append(text)
            self._held_length += len(text)
            if self._held_length > HELD_ARGUMENTS and self._name is not None:
                self._announce(self._name, self._held)
        elif text and self._deltas and isinstance(last := self._deltas[-1], CallArguments) and len(last.text) < 4096:
            self._deltas[-1] = CallArguments(last.index, last.text + text)
        elif text:
            self._deltas.append(CallArguments(self._calls - 1, text))

    def end_call(self, reader: Reader) -> None:
        if self._name is None or not self._held_length:
            raise MalformedError
        if self._held is not None:
            self._announce(self._name, self._held)
        self._name, self._held, self._held_length = None, [], 0
        if reader.transcript is not None:
            reader.transcript.clear()

    def _announce(self, name: str, held: list[str]) -> None:
        call_id = "".join(secrets.choice(_ID_ALPHABET) for _ in range(self._id_length))
        self._deltas += [CallStart(self._calls, call_id, name), CallArguments(self._calls, "".join(held))]
        self._calls += 1
        self._held = None
        self._trim_start = True


class ReplyParser:
    """Drives a syntax's generator with text as it comes."""

    def __init__(self, read: Callable[[Reader, Reply], Reading[None]], plan: Plan, id_length: int) -> None:
        self._reader = Reader()
        self._reply = Reply(plan, id_length)
        self._reading = read(self._reader, self._reply)

    @property
    def is_reasoning(self) -> bool:
        return self._reply.is_reasoning

    def feed(self, text: str) -> list[Delta]:
        self._reader.push(text)
        next(self._reading, None)
        return self._reply.drain()

    def finish(self) -> list[Delta]:
        self._reader.ended = True
        next(self._reading, None)
        self._reply.close()
        return self._reply.drain()
