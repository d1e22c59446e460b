"""The samplers that narrow or reshape a set of candidates, and need no memory of earlier tokens."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.intp]
Reals = NDArray[np.float64]

# Settings are clamped to the first and logits to the second, so that no product or square of them overflows.
LARGEST_SETTING = 1e30
LARGEST_LOGIT = 1e100

_FIRST_SORTED = 256


class Candidates(NamedTuple):
    """The tokens that may still be drawn. There is at least one, and every logit is finite."""

    ids: Ids
    logits: Reals
    ranked: bool  # best first

    def take(self, places: Ids | NDArray[np.bool_] | slice) -> "Candidates":
        """Keeps the candidates at these places, which must be in rising order."""
        return Candidates(self.ids[places], self.logits[places], self.ranked)

    def gaps(self) -> Reals:
        """Gives how far each logit is below the best."""
        gaps: Reals = self.logits - (self.logits[0] if self.ranked else self.logits.max())
        return gaps

    def log_probabilities(self) -> Reals:
        gaps = self.gaps()
        return gaps - math.log(np.exp(gaps).sum())


def clamp(setting: float) -> float:
    return float(max(-LARGEST_SETTING, min(setting, LARGEST_SETTING)))


def top_k(candidates: Candidates, count: int) -> Candidates:
    """Keeps the best `count` tokens, ranked, with ties by lower id."""
    ids, logits, ranked = candidates
    if ranked:
        return candidates if count >= len(ids) else candidates.take(slice(count))
    places = _lowest(-logits, ids, count)
    return Candidates(ids[places], logits[places], True)


def top_p(candidates: Candidates, share: float, least: int) -> Candidates:
    odds = np.exp(candidates.gaps())
    if candidates.ranked:
        mass = odds.cumsum()
        return top_k(candidates, max(int(mass.searchsorted(share * mass[-1])) + 1, least))
    places = _lowest_holding(-candidates.logits, candidates.ids, odds, share * odds.sum(), least)
    return Candidates(candidates.ids[places], candidates.logits[places], True)


def min_p(candidates: Candidates, share: float, least: int) -> Candidates:
    kept = candidates.gaps() >= math.log(share)
    count = int(np.count_nonzero(kept))
    return top_k(candidates, max(count, least)) if candidates.ranked or count < least else candidates.take(kept)


def typical(candidates: Candidates, share: float, least: int) -> Candidates:
    """Keeps the tokens whose surprise is nearest to the expected one."""
    logs = candidates.log_probabilities()
    chances = np.exp(logs)
    distances = np.abs(logs - (chances * logs).sum())
    places = _lowest_holding(distances, candidates.ids, chances, math.nextafter(share, 2), least)
    return candidates.take(np.sort(places))


def top_n_sigma(candidates: Candidates, sigmas: float) -> Candidates:
    return candidates.take(candidates.gaps() >= -sigmas * candidates.logits.std())


def exclude_top_choices(candidates: Candidates, threshold: float, least: int) -> Candidates:
    """Drops all but the least likely of the tokens that reach the threshold."""
    dropped = int(np.count_nonzero(np.exp(candidates.log_probabilities()) >= threshold)) - 1
    if dropped < 1 or len(candidates.ids) - dropped < least:
        return candidates
    if candidates.ranked:
        return candidates.take(slice(dropped, None))
    kept = np.ones(len(candidates.ids), bool)
    kept[_lowest(-candidates.logits, candidates.ids, dropped)] = False
    return candidates.take(kept)


def temperature(candidates: Candidates, heat: float) -> Candidates:
    if heat <= 0:
        return top_k(candidates, 1)
    logits = candidates.logits / max(heat, 1 / LARGEST_SETTING)
    if heat < 0.01:
        logits = logits.clip(-LARGEST_LOGIT, LARGEST_LOGIT)
    return Candidates(candidates.ids, logits, candidates.ranked)


def dynamic_temperature(candidates: Candidates, heat: float, spread: float, exponent: float) -> Candidates:
    """Applies a temperature that rises with the entropy of the candidates."""
    if len(candidates.ids) == 1:
        return candidates
    logs = candidates.log_probabilities()
    doubt = min(abs(float((np.exp(logs) * logs).sum())) / math.log(len(logs)), 1.0)
    coldest = max(0.0, heat - spread)
    return temperature(candidates, coldest + (heat + spread - coldest) * doubt**exponent)


def _lowest(keys: Reals, ids: Ids, count: int) -> Ids:
    """Finds the places of the lowest keys in order, with ties by lower id, and sorts little more than those."""
    if len(keys) <= max(count, _FIRST_SORTED):
        return np.lexsort((ids, keys))[: min(count, len(keys))]
    places = np.flatnonzero(keys <= np.partition(keys, count - 1)[count - 1])
    return places[np.lexsort((ids[places], keys[places]))[:count]]


def _lowest_holding(keys: Reals, ids: Ids, weights: Reals, target: float, least: int) -> Ids:
    """Finds the places of the fewest lowest keys whose weights reach the target."""
    count = max(_FIRST_SORTED, least)
    while True:
        places = _lowest(keys, ids, count)
        needed = int(weights[places].cumsum().searchsorted(target)) + 1
        if needed <= count or count >= len(keys):
            return places[: max(needed, min(least, len(keys)))]
        count *= 8
