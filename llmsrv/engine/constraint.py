"""A compiled grammar."""

from dataclasses import dataclass

from llguidance import LLMatcher


@dataclass(frozen=True, eq=False)
class Constraint:
    """Immutable, so any number of requests may share it."""

    start: LLMatcher
