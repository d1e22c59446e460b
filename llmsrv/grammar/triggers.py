"""Finds the place in a text from which a lazy grammar holds: the first of its trigger words or tokens."""

from collections.abc import Collection, Sequence
from functools import cached_property

from llmsrv.system.errors import RequestError


class Triggers:
    """The triggers of one grammar. The choices of a request share it."""

    def __init__(self, words: Collection[bytes], tokens: Collection[int], pieces: Sequence[bytes]) -> None:
        self.words, self.tokens, self.pieces = words, frozenset(tokens), pieces
        self.longest = max(map(len, words), default=1)

    def spell(self, text: bytes) -> list[int]:
        """Gives a token for each byte, since a grammar is fed tokens and a trigger may start within one."""
        if not set(text) <= self._byte_ids.keys():
            raise RequestError("this model has no token for each byte of a trigger; use a whole token as the trigger")
        return [self._byte_ids[byte] for byte in text]

    @cached_property
    def _byte_ids(self) -> dict[int, int]:
        return {piece[0]: token for token, piece in enumerate(self.pieces) if len(piece) == 1}


class TriggerSearch:
    """One generation's wait for a trigger."""

    def __init__(self, triggers: Triggers) -> None:
        self.triggers = triggers
        self._recent: list[int] = []  # enough tokens to hold the start of any word

    def add(self, token: int) -> tuple[bytes, list[int]] | None:
        """Takes a token. If it completes a trigger, gives the text from there on: a token's end, then whole tokens."""
        triggers, pieces = self.triggers, self.triggers.pieces
        if token in triggers.tokens:
            return b"", [token]
        if pieces[token]:
            self._recent = [*self._recent[-triggers.longest :], token]
        text = b"".join(pieces[each] for each in self._recent)
        start = min((at for word in triggers.words if (at := text.find(word)) >= 0), default=None)
        if start is None:
            return None
        tokens = self._recent
        while start >= len(pieces[tokens[0]]):
            start -= len(pieces[tokens.pop(0)])
        return (pieces[tokens[0]][start:], tokens[1:]) if start else (b"", tokens)
