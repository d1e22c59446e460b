"""Shares a chat's log-probabilities out among its reasoning, its text and its calls."""

from typing import NamedTuple

from llmsrv.chat.conversation import CallArguments, CallStart, Content, Delta, Reasoning
from llmsrv.http.api.logprobs import Entry, TokenPlaces


class Scored(NamedTuple):
    """A delta and the entries that are settled with it. The delta is empty if its text went before."""

    delta: Delta
    entries: list[Entry]


class ChatLogprobs:
    """Finds each delta in the model's text. A token that was parsed away, such as a marker, has no entry."""

    def __init__(self, places: TokenPlaces, *, inline_reasoning: bool) -> None:
        self.places = places
        self._inline_reasoning = inline_reasoning
        self._text = ""  # that no delta has accounted for
        self._start = 0  # of that, in the reply
        self._latest: Delta = Content("")  # an empty delta of the latest kind
        self._begun = b""  # of the first waiting token, which may go on in the next delta

    def score(self, text: str, deltas: list[Delta]) -> list[Scored]:
        """Takes more of the model's text, and the deltas that the parser made of it."""
        self._text += text
        scored = []
        for place, delta in enumerate(deltas):
            if isinstance(delta, Reasoning) and self._inline_reasoning:  # the content has it too
                scored.append(Scored(delta, []))
                continue
            follows = type(delta) is type(self._latest)
            if not follows:
                scored += self.rest()
            if isinstance(delta, CallStart):
                scored.append(Scored(delta, []))
                continue
            if isinstance(delta, CallArguments):
                start, end = 0, self._end_of_call(deltas[place:])
            else:
                start, end = self._find(delta.text, follows=follows)
            scored.append(Scored(delta, self._cover(self._start + start, self._start + end)))
            self._text, self._start, self._latest = self._text[end:], self._start + end, delta._replace(text="")
        return scored

    def rest(self) -> list[Scored]:
        """Settles a token of which only a part was returned."""
        begun, self._begun = self._begun, b""
        return [Scored(self._latest, [Entry(self.places.waiting[0].step, begun)])] if begun else []

    def _find(self, said: str, *, follows: bool) -> tuple[int, int]:
        """Finds a delta's text, which is the latest of its spelling unless it goes on from the one before."""
        if follows and self._text.startswith(said):
            return 0, len(said)
        for part in (said, said.strip()):
            if part and (start := self._text.rfind(part)) >= 0:
                return start, start + len(part)
        return 0, 0  # the parser wrote it, as it does the <think> that a prompt had opened

    def _end_of_call(self, deltas: list[Delta]) -> int:
        after = "".join(delta.text for delta in deltas if isinstance(delta, Content))
        end = self._text.rfind(after)
        return len(self._text) if end < 0 else end

    def _cover(self, start: int, end: int) -> list[Entry]:
        waiting, entries = self.places.waiting, []
        while waiting and waiting[0].start < end:
            self._begun += waiting[0].within(start, end)
            if waiting[0].end > end:
                break
            step = waiting.popleft().step
            if self._begun:
                entries.append(Entry(step, self._begun))
            self._begun = b""
        return entries
