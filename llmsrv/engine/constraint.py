"""Which tokens may come next: those that a grammar admits, less those that the request bans."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llmsrv.errors import RequestError
from llmsrv.graph import Floats

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.uint32]  # as in `Want.allowed`

# Every stream waits while a grammar is followed. It earns processor time with each token, and may save up a little.
SECONDS_PER_TOKEN = 0.05
MOST_SAVED_SECONDS = 1.0


def mask_of(tokens: Collection[int], vocabulary_size: int) -> Mask:
    admitted = np.zeros(-(-vocabulary_size // 32) * 32, bool)
    admitted[list(tokens)] = True
    return np.packbits(admitted, bitorder="little").view(np.uint32)


def mask_without(banned: Collection[int], vocabulary_size: int) -> Mask:
    admitted = np.arange(-(-vocabulary_size // 32) * 32) < vocabulary_size
    admitted[list(banned)] = False
    return np.packbits(admitted, bitorder="little").view(np.uint32)


def next_mask(matcher: "LLMatcher", end_ids: frozenset[int], vocabulary_size: int) -> Mask:
    """Means nothing if the matcher is in error afterwards."""
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint32).copy()
    # The matcher's own end token lies just past the vocabulary.
    mask[vocabulary_size // 32] &= (1 << vocabulary_size % 32) - 1
    if matcher.is_accepting():
        for token in end_ids:
            mask[token // 32] |= 1 << token % 32
    return mask[: -(-vocabulary_size // 32)]


@dataclass(frozen=True, eq=False)
class Constraint:
    """A compiled grammar. It never changes, so any number of requests may share it."""

    start: "LLMatcher" = field(repr=False)  # only ever copied
    first_mask: Mask = field(repr=False)


class Gate:
    """One generation's place in its constraint, if it has one. `allowed` is None or admits at least one token."""

    def __init__(
        self, constraint: Constraint | None, banned: Collection[int], end_ids: frozenset[int], vocabulary_size: int
    ) -> None:
        self._end_ids = end_ids
        self._size = vocabulary_size
        self._seconds_left = MOST_SAVED_SECONDS
        self._matcher = constraint.start.deep_copy() if constraint else None
        self._unbanned = mask_without(banned, vocabulary_size) if banned else None
        self.allowed = self._unbanned
        if constraint:
            self._admit(constraint.first_mask)
        elif self.allowed is not None and not self.allowed.any():
            raise RequestError("`logit_bias` bans every token; leave at least one")

    @property
    def exhausted(self) -> bool:
        """The grammar is complete, and nothing more can follow."""
        return self._matcher is not None and self._matcher.is_stopped()

    def masked(self, logits: Floats) -> Floats:
        """What a backend makes of all the logits when it is given `allowed`."""
        assert self.allowed is not None
        admitted = np.unpackbits(self.allowed.view(np.uint8), count=len(logits), bitorder="little")
        return np.where(admitted, logits, np.float32(-np.inf))

    def accept(self, token: int) -> bool:
        """Whether the token ends the text. An end token does not if the grammar needs more after it."""
        matcher = self._matcher
        if matcher is None:
            return token in self._end_ids
        if token in self._end_ids and matcher.is_accepting():
            return True
        started = time.thread_time()
        matcher.consume_token(token)
        self._seconds_left -= time.thread_time() - started
        self._check(matcher)
        return matcher.is_accepting() if token in self._end_ids else not self._end_ids and matcher.is_stopped()

    def prepare(self) -> None:
        """Updates `allowed` for the next token."""
        if self._matcher:
            started = time.thread_time()
            mask = next_mask(self._matcher, self._end_ids, self._size)
            earned = SECONDS_PER_TOKEN - (time.thread_time() - started)
            self._seconds_left = min(self._seconds_left + earned, MOST_SAVED_SECONDS)
            self._check(self._matcher)
            if self._seconds_left < 0:
                raise RequestError(f"the grammar takes over {SECONDS_PER_TOKEN} s a token; make it less ambiguous")
            self._admit(mask)

    def _admit(self, mask: Mask) -> None:
        assert self._matcher
        self.allowed = mask if self._unbanned is None else mask & self._unbanned
        if self.allowed.any():
            return
        if not mask.any():
            raise RequestError("the grammar admits no token of this model at this point; allow other characters")
        if not (self._end_ids and self._matcher.is_accepting()):
            raise RequestError(
                "`logit_bias` or `ignore_eos` bans every token that the grammar admits next; lift the ban"
            )
        # A grammar that cannot go on ends, even if the end is banned.
        self.allowed = mask_of(self._end_ids, self._size)

    @staticmethod
    def _check(matcher: "LLMatcher") -> None:
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0][:200]
            raise RequestError(f"the grammar could not be followed any further ({reason}); make it simpler")
