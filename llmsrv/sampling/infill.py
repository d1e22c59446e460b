"""The sampler for code completion: it goes on only while the model is sure of what comes next."""

from collections.abc import Collection, Sequence

import numpy as np

from llmsrv.sampling.filters import Candidates, top_k

_MOST_POOLED = 128
_LEAST_PROBABILITY = 0.2


class Infill:
    def __init__(self, pieces: Sequence[bytes], end_ids: Collection[int]) -> None:
        self._pieces, self._end_ids = pieces, np.array(sorted(end_ids), np.intp)
        self._ending: Candidates | None = None

    def note_allowed(self, candidates: Candidates) -> None:
        """Finds the best end token, before any sampler drops it. A ban or a grammar may leave none."""
        is_end = np.isin(candidates.ids, self._end_ids)
        self._ending = top_k(candidates.take(is_end), 1) if is_end.any() else None

    def __call__(self, candidates: Candidates) -> Candidates:
        is_end, chances = np.isin(candidates.ids, self._end_ids), np.exp(candidates.log_probabilities())
        if 3 * len(chances) * chances[is_end].sum() > chances[~is_end].sum():
            return candidates.take(is_end)
        best = top_k(candidates, _MOST_POOLED)
        is_end = np.isin(best.ids, self._end_ids)
        pieces = [b"" if ends else self._pieces[token] for token, ends in zip(best.ids, is_end, strict=True)]
        chances = np.array(_pooled(pieces, (np.exp(best.gaps()) / np.exp(candidates.gaps()).sum()).tolist()))
        sure = ~is_end & (chances >= _LEAST_PROBABILITY)
        if not sure.any():
            return self._ending or best.take(np.array([chances.argmax()]))
        sure &= chances >= min(chances[sure | is_end].sum() / (sure.sum() + 1), chances[sure].max())
        return best.take(sure | is_end)


def _pooled(pieces: list[bytes], chances: list[float]) -> list[float]:
    """Wherever one token's text starts another's, gives the likelier of the two the probability of both."""
    for short, start in enumerate(pieces):
        for long, piece in enumerate(pieces if start else ()):
            if short != long and piece.startswith(start) and chances[short] and chances[long]:
                winner, loser = (long, short) if chances[long] > chances[short] else (short, long)
                chances[winner], chances[loser] = chances[winner] + chances[loser], 0.0
    return chances
