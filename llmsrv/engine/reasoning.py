"""Parses a chat's reply as it is made, to end its reasoning when that is due, and to stop only within its answer."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

_ANSWER_SHARE = 4  # a budget leaves the answer one token in this many,
_MOST_ANSWER_ROOM = 1024  # up to this number
_MOST_CHARACTER_TOKENS = 3  # past the budget, to finish a character


class ChatParser(Protocol):
    """A parser like the one that reads the reply for the client, and cuts its answer at a stop string."""

    @property
    def is_reasoning(self) -> bool: ...

    @property
    def stop_word(self) -> str | None: ...

    def feed(self, text: str) -> object: ...

    def finish(self) -> object: ...


@dataclass(frozen=True, slots=True)
class ReasoningRules:
    """How to tell a chat's reasoning from its answer, and when to end it."""

    new_parser: Callable[[], ChatParser]
    budget: int | None = None  # in tokens
    message: tuple[int, ...] = ()  # is written before the closer
    closer: tuple[int, ...] = ()
    end_now: threading.Event | None = None  # which the client may set at any time

    @property
    def may_force(self) -> bool:
        return self.budget is not None or self.end_now is not None


class ReasoningFollower:
    """Reads one generation's text, and says which tokens it must write."""

    def __init__(self, rules: ReasoningRules, most_tokens: int | None) -> None:
        self._rules = rules
        self._parser = rules.new_parser()
        self._message = rules.message
        self._last_place: int | None = None  # in the reply, at which the closing leaves the answer its room
        if rules.budget is not None and most_tokens is not None:
            room = min(-(-most_tokens // _ANSWER_SHARE), _MOST_ANSWER_ROOM)
            self._last_place = most_tokens - room - len(rules.closer)
            if len(self._message) > self._last_place:
                self._message = ()
            self._last_place -= len(self._message)
        self._made = self._spent = self._overdue = 0
        self._forced: deque[int] = deque()

    @property
    def stop_word(self) -> str | None:
        return self._parser.stop_word

    @property
    def forced(self) -> int | None:
        """Gives the token that must come next, if the reasoning is being closed."""
        return self._forced[0] if self._forced else None

    def add(self, text: str, *, last: bool = False) -> None:
        """Takes one token's text."""
        self._made += 1
        if self._forced:
            self._forced.popleft()
        elif self._parser.is_reasoning:
            self._spent += 1
        self._parser.feed(text)
        if last:
            self._parser.finish()
        if len(self._forced) >= len(self._rules.closer) and not self._parser.is_reasoning:
            self._forced.clear()  # the message itself closed it

    def look_ahead(self, *, within_character: bool) -> None:
        """Decides whether the closing begins with the next token."""
        if self._forced or not self._parser.is_reasoning or not self._is_due():
            return
        if within_character and self._overdue < _MOST_CHARACTER_TOKENS:
            self._overdue += 1
            return
        self._forced.extend(self._message + self._rules.closer)
        self._message, self._overdue = (), 0

    def give_up_closing(self) -> None:
        self._forced.clear()

    def _is_due(self) -> bool:
        rules = self._rules
        if rules.end_now and rules.end_now.is_set():
            return True
        if self._last_place is not None and self._made >= self._last_place:
            return True
        return rules.budget is not None and self._spent >= rules.budget
