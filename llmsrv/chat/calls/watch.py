"""Reads a chat's reply ahead of its client, to find the calls and the answer that must be checked."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from llmsrv.chat.calls.plan import Plan
from llmsrv.chat.calls.reader import Reader, Reading
from llmsrv.chat.calls.reply import Reply
from llmsrv.chat.calls.syntaxes.base import Syntax
from llmsrv.chat.conversation import Content, Schema
from llmsrv.grammar.watch import Value

_LONGEST_HEAD = 512


class Checks(NamedTuple):
    always: frozenset[str]  # the tools whose every call is checked
    held_head: re.Pattern[str] | None  # if given, any call is checked unless the reply starts like this
    tools: Mapping[str, Schema]  # as the client sent them
    answer: str | None  # the answer's schema as JSON, if it is checked

    @property
    def is_needed(self) -> bool:
        return bool(self.always) or self.held_head is not None or self.answer is not None


class ReplyWatch:
    """Finds a reply's values to check. A call is held from the token in which its arguments begin.

    A client's parser shows nothing of the call before that token.
    """

    def __init__(self, syntax: Syntax, plan: Plan, checks: Checks) -> None:
        self._checks = checks
        self._head = ""
        self._reader = Reader()
        self._calls = _Calls(replace(plan, reasoning_format="auto"), self._needs_check)
        self._reading = syntax.read(self._reader, self._calls)
        self._answer: list[str] = []

    @property
    def held_from(self) -> int | None:
        return self._calls.held_from

    def feed(self, text: str, index: int) -> list[Value]:
        self._head += text[: _LONGEST_HEAD - len(self._head)]
        self._calls.index = index
        self._reader.push(text)
        return self._read()

    def finish(self, *, is_cut: bool) -> list[Value]:
        self._reader.ended = True
        values = self._read()
        if self._checks.answer is not None and not is_cut and not self._calls.calls:
            values.append(Value("the reply", self._checks.answer, "".join(self._answer), self._calls.answer_start or 0))
        return values

    def _read(self) -> list[Value]:
        next(self._reading, None)
        calls = self._calls
        if texts := [delta.text for delta in calls.drain() if isinstance(delta, Content)]:
            calls.note_answer()
            self._answer += texts
        whole, calls.whole = calls.whole, []
        tools = self._checks.tools
        return [Value(f"the call of `{name}`", json.dumps(tools[name]), text, start) for name, text, start in whole]

    def _needs_check(self, name: str | None) -> bool:
        checks = self._checks
        return (
            name is None or name in checks.always or bool(checks.held_head and not checks.held_head.match(self._head))
        )


class _Calls(Reply):
    """Notes where each call's arguments begin, and what they are."""

    def __init__(self, plan: Plan, needs_check: Callable[[str | None], bool]) -> None:
        super().__init__(plan, id_length=0)
        self._needs_check = needs_check
        self._pieces: list[str] = []
        self.index = 0  # of the token that is being read
        self.held_from: int | None = None
        self.answer_start: int | None = None
        self.whole: list[tuple[str, str, int]] = []  # the name, the arguments and their first token

    def note_answer(self) -> None:
        if self.answer_start is None:
            self.answer_start = self.index

    def attempt(self, reader: Reader, calls: Reading[None], consumed: str = "") -> Reading[None]:
        self.note_answer()  # which this is, if it turns out to be no call
        yield from super().attempt(reader, calls, consumed)

    def forget_call(self) -> None:
        super().forget_call()
        self._pieces, self.held_from = [], None

    def arguments(self, text: str) -> None:
        if not self._pieces and self._needs_check(self._name):
            self.held_from = self.index
        self._pieces.append(text)
        super().arguments(text)

    def end_call(self) -> None:
        name, pieces, start = self._name, self._pieces, self.held_from
        super().end_call()
        if name is not None and start is not None:
            self.whole.append((name, "".join(pieces), start))
