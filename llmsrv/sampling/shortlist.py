"""Runs the usual samplers, in their usual order, on plain lists. For a few dozen tokens NumPy is mostly overhead."""

import math
from bisect import bisect_left, bisect_right
from itertools import accumulate

from llmsrv.sampling.filters import clamp
from llmsrv.sampling.settings import Sampling

_ORDER = ("top_k", "top_p", "min_p", "temperature")
_MOST_CANDIDATES = 128
_LEAST_HEAT = 0.01  # a colder one needs clipping


class Shortlist:
    def __init__(self, names: list[str], settings: Sampling) -> None:
        self.length = 1 if names == ["greedy"] else settings.top_k
        self._share = settings.top_p if "top_p" in names else None
        self._least_gap = math.log(settings.min_p) if "min_p" in names else -math.inf
        self._heat = clamp(settings.temperature) if "temperature" in names else 1.0
        self._least = max(1, settings.min_keep)

    @staticmethod
    def covers(names: list[str], settings: Sampling) -> bool:
        """Tells whether a shortlist can run these samplers. The settings alone decide, so it holds for a request."""
        return not settings.mirostat and (
            names == ["greedy"]
            or (
                names == [name for name in _ORDER if name in names or name == "top_k"]
                and settings.top_k <= _MOST_CANDIDATES
                and settings.temperature >= _LEAST_HEAT
                and settings.dynatemp_range <= 0
            )
        )

    def place(self, logits: list[float], draw: float) -> int:
        """Finds where a draw from [0, 1) falls among up to `length` finite logits, best first."""
        best, count, exp = logits[0], len(logits), math.exp
        if self._share is not None:
            mass = list(accumulate([exp(logit - best) for logit in logits]))
            count = min(count, bisect_left(mass, self._share * mass[-1]) + 1)
        count = bisect_right(logits, -self._least_gap, 0, count, key=best.__sub__)
        heat = self._heat
        mass = list(accumulate([exp((logit - best) / heat) for logit in logits[: max(count, self._least)]]))
        return bisect_right(mass, draw * mass[-1])
