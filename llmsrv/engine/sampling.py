"""Picks a token from the backend's candidates."""

import secrets
import struct

import numpy as np
import xxhash
from numpy.typing import NDArray

from llmsrv.engine.request import Sampling
from llmsrv.engine.sampling_checks import check_sampling, sampler_order
from llmsrv.graph import Scores

__all__ = ["Sampler", "check_sampling", "sampler_order"]

# Beyond this many candidates, one array of all the logits is cheaper than lists.
_MOST_LISTED = 1024


def draw(seed: int, index: int) -> float:
    """Uniform in [0, 1). Keyed by the token's index and not taken from a stream, so that a replay draws the same."""
    return (xxhash.xxh3_64_intdigest(struct.pack("<QQ", seed % 2**64, index)) >> 11) / 2**53


class Sampler:
    def __init__(self, settings: Sampling) -> None:
        self._settings = settings
        self._seed = secrets.randbits(64) if settings.seed is None else settings.seed
        self._greedy = settings.temperature <= 0
        self.top_k = 1 if self._greedy else settings.top_k if 0 < settings.top_k <= _MOST_LISTED else 0

    def pick(self, scores: Scores, index: int) -> tuple[int, float] | None:
        """The token and its logit, or None if no logit is usable."""
        ids, logits = self._candidates(scores)
        if not len(ids) or logits[0] == np.inf:
            return None
        place = 0 if self._greedy else self._draw_place(np.asarray(logits, np.float64), index)
        return int(ids[place]), float(logits[place])

    def _candidates(self, scores: Scores) -> tuple[list[int] | NDArray[np.intp], list[float] | NDArray[np.float32]]:
        if scores.all_logits is None:
            return scores.ids, scores.logits
        ids = np.flatnonzero(scores.all_logits > -np.inf)
        ids = ids[np.argsort(-scores.all_logits[ids], kind="stable")]
        if self._settings.top_k > 0:
            ids = ids[: self._settings.top_k]
        return ids, scores.all_logits[ids]

    def _draw_place(self, logits: NDArray[np.float64], index: int) -> int:
        """llama-server's order: top-p and min-p see the distribution before temperature."""
        settings = self._settings
        gaps = logits - logits[0]
        odds = np.exp(gaps)
        count = int(np.count_nonzero(odds >= settings.min_p))
        if settings.top_p < 1:
            mass = odds.cumsum()
            count = min(count, int(mass.searchsorted(settings.top_p * mass[-1])) + 1)
        if count <= 1:
            return 0
        mass = np.exp(gaps[:count] / max(settings.temperature, 1e-30)).cumsum()
        return min(int(mass.searchsorted(draw(self._seed, index) * mass[-1], side="right")), count - 1)
