"""Finds the values in a reply that must be checked, because no grammar holds their whole schema."""

from collections.abc import Callable
from typing import NamedTuple, Protocol


class Value(NamedTuple):
    subject: str  # as an error names it
    schema: str  # as JSON
    text: str
    start: int  # the index of the token in which it begins


class Redraw(NamedTuple):
    """The tokens that a generation keeps from an earlier one whose value failed its check, and the attempt's number."""

    kept: tuple[int, ...] = ()
    attempt: int = 0


class Watch(Protocol):
    @property
    def held_from(self) -> int | None:
        """Gives the index of the first token that a stream must hold back, while a call that needs a check is open."""

    def feed(self, text: str, index: int) -> list[Value]:
        """Takes the text of one token, and returns the calls that it completes."""

    def finish(self, *, is_cut: bool) -> list[Value]:
        """Returns the values that the reply's end completes."""


NewWatch = Callable[[], Watch]


class WholeText:
    """Watches a reply that is one JSON value."""

    held_from = None

    def __init__(self, schema: str) -> None:
        self._schema = schema
        self._texts: list[str] = []

    def feed(self, text: str, index: int) -> list[Value]:
        self._texts.append(text)
        return []

    def finish(self, *, is_cut: bool) -> list[Value]:
        return [] if is_cut else [Value("the reply", self._schema, "".join(self._texts), 0)]
