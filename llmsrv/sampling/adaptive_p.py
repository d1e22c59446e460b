"""Adaptive-p: favours tokens whose probability is near a target, and steers by those that were drawn."""

import numpy as np

from llmsrv.sampling.filters import Candidates
from llmsrv.sampling.settings import Sampling

# The curve is llama.cpp's, so that a target means the same here.
_WIDTH, _SHARPNESS = 0.3, 10.0


class AdaptiveP:
    def __init__(self, settings: Sampling) -> None:
        self._target, self._decay = settings.adaptive_target, settings.adaptive_decay
        self._mean = self._target  # of the probabilities that the drawn tokens had, with older ones counting less
        self._probabilities = np.ones(1)

    def __call__(self, candidates: Candidates) -> Candidates:
        self._probabilities = np.exp(candidates.log_probabilities())
        aim = min(max(2 * self._target - self._mean, 0.0), 1.0)
        distances = np.abs(self._probabilities - aim) / _WIDTH
        return Candidates(candidates.ids, -_SHARPNESS * distances**2 / (1 + distances), False)

    def learn(self, place: int) -> None:
        """Notes which of the last candidates was drawn."""
        self._mean += (1 - self._decay) * (float(self._probabilities[place]) - self._mean)
