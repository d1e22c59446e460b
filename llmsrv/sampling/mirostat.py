"""Mirostat: a cut-off that is steered to hold the text's surprise, in bits a token, near a target."""

import math

import numpy as np

from llmsrv.sampling.filters import Candidates, clamp, top_k
from llmsrv.sampling.settings import Sampling

_FITTED_TOKENS = 100


class Mirostat:
    def __init__(self, settings: Sampling, vocabulary_size: int) -> None:
        self._version = settings.mirostat
        self._target, self._rate = clamp(settings.mirostat_tau), clamp(settings.mirostat_eta)
        self._log_size = math.log(vocabulary_size)
        self._most_surprise = 2 * self._target

    def __call__(self, candidates: Candidates) -> Candidates:
        if self._version == 1:
            return top_k(candidates, self._zipf_count(candidates))
        kept = candidates.log_probabilities() >= -self._most_surprise * math.log(2)
        return candidates.take(kept) if kept.any() else top_k(candidates, 1)

    def learn(self, probability: float) -> None:
        self._most_surprise -= self._rate * (-math.log2(probability) - self._target)

    def _zipf_count(self, candidates: Candidates) -> int:
        """Fits Zipf's law to the best tokens, and solves it for the count that gives the wanted surprise."""
        logits = top_k(candidates, _FITTED_TOKENS).logits
        if len(logits) == 1:
            return 1
        steps = np.diff(np.log(np.arange(1, len(logits) + 1)))
        exponent = max(float((steps * -np.diff(logits)).sum() / (steps * steps).sum()), 1e-9)
        excess = exponent - 1
        scale = excess / -math.expm1(-excess * self._log_size) if excess else 1 / self._log_size
        log_count = (math.log(scale) + self._most_surprise * math.log(2)) / exponent
        return max(1, int(math.exp(min(log_count, self._log_size + 1))))
