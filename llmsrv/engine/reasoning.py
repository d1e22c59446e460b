"""Follows a reply's reasoning, to end it when its budget is spent or its client asks, and to keep stops out of it."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from llmsrv.engine.text_stream import first_stop, possible_stop

_ANSWER_SHARE = 4  # a budget leaves the answer one token in this many,
_MOST_ANSWER_ROOM = 1024  # up to this number
_MOST_CHARACTER_TOKENS = 3  # past the budget, to finish a character
_LONGEST_UNDECIDED = 256  # characters that are neither reasoning nor yet the answer


class ReasoningWatch(Protocol):
    @property
    def is_reasoning(self) -> bool: ...

    def feed(self, text: str) -> str | None:
        """Takes more of the reply, and returns what that adds to the answer: None for nothing, and "" for a call."""


@dataclass(frozen=True, slots=True)
class ReasoningRules:
    """How to find a chat's reasoning, and when to end it. With these, a request's stop strings hold only outside it."""

    new_watch: Callable[[], ReasoningWatch]
    budget: int | None = None  # in tokens
    message: tuple[int, ...] = ()  # is written before the closer
    closer: tuple[int, ...] = ()
    end_now: threading.Event | None = None  # which the client may set at any time
    turn_ends: tuple[str, ...] = ()  # stop strings that hold within the reasoning too

    @property
    def may_force(self) -> bool:
        return self.budget is not None or self.end_now is not None


class ReasoningFollower:
    """Reads one generation's text, and says which tokens it must write."""

    def __init__(self, rules: ReasoningRules, stops: tuple[str, ...], most_tokens: int | None) -> None:
        self._rules = rules
        self._watch = rules.new_watch()
        self._stops = _AnswerStops(self._watch, stops) if any(stops) else None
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
        return self._stops.stop_word if self._stops else None

    @property
    def forced(self) -> int | None:
        """Gives the token that must come next, if the reasoning is being closed."""
        return self._forced[0] if self._forced else None

    def add(self, text: str, *, last: bool = False) -> str:
        """Takes one token's text, and returns what of the reply is safe to send."""
        self._made += 1
        if self._forced:
            self._forced.popleft()
        elif self._watch.is_reasoning:
            self._spent += 1
        if self._stops:
            text = self._stops.add(text, last=last)
        else:
            self._watch.feed(text)
        if len(self._forced) >= len(self._rules.closer) and not self._watch.is_reasoning:
            self._forced.clear()  # the message itself closed it
        return text

    def look_ahead(self, *, within_character: bool) -> None:
        """Decides whether the closing begins with the next token."""
        if self._forced or not self._watch.is_reasoning or not self._is_due():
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


class _AnswerStops:
    """Cuts a reply at a stop string in its answer. One in a marker, or in the space after the reasoning, is none."""

    def __init__(self, watch: ReasoningWatch, stops: tuple[str, ...]) -> None:
        self._watch = watch
        self._stops = tuple(filter(None, stops))
        self._held = ""
        self._exempt = 0  # of the held characters, those that are known to come before the answer
        self._undecided: str | None = ""  # the text since the start or the reasoning; None once the answer has begun
        self.stop_word: str | None = None

    def add(self, text: str, *, last: bool) -> str:
        for character in text:
            self._read(character)
        free, answer = self._held[: self._exempt], self._held[self._exempt :]
        found = first_stop(answer, self._stops)
        if found and (self._undecided is None or last):
            at, self.stop_word = found
            return free + answer[:at]
        safe = len(answer) if last else 0 if found else possible_stop(answer, self._stops)
        self._held, self._exempt = answer[safe:], 0
        return free + answer[:safe]

    def _read(self, character: str) -> None:
        self._held += character
        was_reasoning = self._watch.is_reasoning
        said = self._watch.feed(character)
        if was_reasoning or self._watch.is_reasoning:
            self._exempt, self._undecided = len(self._held), ""
        elif self._undecided is not None:
            self._undecided += character
            if said is not None or len(self._undecided) > _LONGEST_UNDECIDED:
                start = self._undecided.rfind(said) if said else -1
                begun = len(self._undecided) - start if start >= 0 else len(self._undecided.lstrip())
                self._exempt, self._undecided = max(self._exempt, len(self._held) - begun), None
