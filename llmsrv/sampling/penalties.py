"""The samplers that move the logits of a few tokens: a fixed bias, and two that work against repetition."""

import math
import re
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from llmsrv.sampling.filters import LARGEST_LOGIT, LARGEST_SETTING, Candidates, Ids, Reals, clamp
from llmsrv.sampling.settings import Sampling

# With a shifting context the history has no end, and a step must not cost more and more.
MOST_DRY_LAST_N = 2**17


class Adjustment(Protocol):
    only_lowers: bool
    touched: int  # how many tokens it moves at this step
    growth: int  # the most that one more token can add to that

    def __call__(self, candidates: Candidates) -> Candidates: ...
    def accept(self, token: int) -> None: ...


class Bias:
    growth = 0

    def __init__(self, pairs: Sequence[tuple[int, float]], vocabulary_size: int) -> None:
        self._biases = np.zeros(vocabulary_size)
        for token, bias in pairs:
            self._biases[token] += clamp(bias)
        self.only_lowers = bool(self._biases.max() <= 0)
        self.touched = int(np.count_nonzero(self._biases))

    def __call__(self, candidates: Candidates) -> Candidates:
        return _moved(candidates, candidates.logits + self._biases[candidates.ids])

    def accept(self, token: int) -> None:
        """Does nothing, since a bias does not depend on the text."""


class Penalties:
    """Applies repeat, presence and frequency penalties to the last tokens, the prompt's included."""

    growth = 1

    def __init__(self, settings: Sampling, prompt: Sequence[int], vocabulary_size: int) -> None:
        self._repeat = max(clamp(settings.repeat_penalty), 1 / LARGEST_SETTING)
        self._presence, self._frequency = clamp(settings.presence_penalty), clamp(settings.frequency_penalty)
        self._last_n = settings.repeat_last_n
        recent = prompt if self._last_n < 0 else prompt[max(0, len(prompt) - self._last_n) :]
        self._recent = deque(recent if self._last_n >= 0 else ())  # those that will leave the last n
        self._counts = np.bincount(np.array(recent, np.intp), minlength=vocabulary_size)
        self.only_lowers = self._repeat >= 1 and self._presence >= 0 and self._frequency >= 0
        self.touched = int(np.count_nonzero(self._counts))

    def __call__(self, candidates: Candidates) -> Candidates:
        counts = self._counts[candidates.ids]
        places = counts.nonzero()[0]
        if not len(places):
            return candidates
        logits = candidates.logits.copy()
        seen = logits[places]
        scaled = np.where(seen > 0, seen / self._repeat, seen * self._repeat)
        logits[places] = scaled - (counts[places] * self._frequency + self._presence)
        return _moved(candidates, logits)

    def accept(self, token: int) -> None:
        if not self._counts[token]:
            self.touched += 1
        self._counts[token] += 1
        if self._last_n < 0:
            return
        self._recent.append(token)
        if len(self._recent) > self._last_n:
            oldest = self._recent.popleft()
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                self.touched -= 1


class Dry:
    """Penalizes a token that would extend a run of tokens seen before, exponentially in the run's length."""

    only_lowers = True
    growth = MOST_DRY_LAST_N

    def __init__(self, settings: Sampling, prompt: Sequence[int], pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._multiplier, self._log_base = clamp(settings.dry_multiplier), math.log(settings.dry_base)
        self._allowed = min(settings.dry_allowed_length, MOST_DRY_LAST_N)
        last_n = settings.dry_penalty_last_n
        self._last_n = MOST_DRY_LAST_N if last_n < 0 else min(last_n, MOST_DRY_LAST_N)
        self._breakers = [text.encode(errors="replace") for text in settings.dry_sequence_breakers if text]
        self._longest_breaker = max(map(len, self._breakers), default=1)

        recent = prompt[-self._last_n :]
        self._tokens = np.array(recent, np.int32)
        self._runs = _suffix_runs(recent).astype(np.int32)  # how many tokens before each place equal the last ones
        self._is_breaker = np.zeros(len(pieces), bool)
        if self._breakers:
            has_breaker = re.compile(b"|".join(map(re.escape, self._breakers))).search
            self._is_breaker[[token for token in set(recent) if has_breaker(pieces[token])]] = True
        spelled = [pieces[token] for token in recent]
        self._tail = b"".join(spelled)
        ends = [at + len(breaker) for breaker in self._breakers if (at := self._tail.rfind(breaker)) >= 0]
        broken = int(np.cumsum(list(map(len, spelled))).searchsorted(max(ends))) + 1 if ends else 0
        self._unbroken = len(recent) - broken  # tokens since the last breaker, which no run crosses
        self._tail = self._tail[-self._longest_breaker :]

        self._penalties = np.zeros(len(pieces))
        self._penalized: Ids = np.zeros(0, np.intp)
        self._update_penalties()

    def __call__(self, candidates: Candidates) -> Candidates:
        return _moved(candidates, candidates.logits - self._penalties[candidates.ids]) if self.touched else candidates

    def accept(self, token: int) -> None:
        extended = np.where(self._tokens == token, self._runs + 1, 0)
        self._runs = np.concatenate(([0], extended), dtype=np.int32)[-self._last_n :]
        self._tokens = np.append(self._tokens, np.int32(token))[-self._last_n :]
        piece = self._pieces[token]
        before = self._tail[-self._longest_breaker :]
        self._tail = before + piece
        self._is_breaker[token] = any(breaker in piece for breaker in self._breakers)
        breaks = any(
            self._tail.find(breaker, max(0, len(before) - len(breaker) + 1)) >= 0 for breaker in self._breakers
        )
        self._unbroken = 0 if breaks else self._unbroken + 1
        self._update_penalties()

    def _update_penalties(self) -> None:
        self._penalties[self._penalized] = 0
        places = np.flatnonzero(self._runs[1:] >= self._allowed) + 1
        # A run of `place` tokens already reaches back to the start of the last n.
        excess = np.minimum(np.minimum(self._runs[places], places), self._unbroken) - self._allowed
        tokens = self._tokens[places]
        counted = (excess >= 0) & ~self._is_breaker[tokens]
        growth = np.exp(np.minimum(excess[counted] * self._log_base, math.log(LARGEST_SETTING)))
        np.maximum.at(self._penalties, tokens[counted], self._multiplier * growth)
        self._penalized = np.unique(tokens[counted]).astype(np.intp)
        self.touched = len(self._penalized)


def _moved(candidates: Candidates, logits: Reals) -> Candidates:
    return Candidates(candidates.ids, np.maximum(np.minimum(logits, LARGEST_LOGIT), -LARGEST_LOGIT), False)


def _suffix_runs(tokens: Sequence[int]) -> Ids:
    """Finds, for each place, the longest suffix that the tokens before it share with all the tokens (Z algorithm)."""
    backwards, size = tokens[::-1], len(tokens)
    runs = [0] * (size + 1)
    start = reach = 0
    for shift in np.flatnonzero(np.equal(backwards, backwards[:1])).tolist()[1:]:  # the others' runs are 0
        run = min(runs[shift - start], reach - shift) if shift < reach else 0
        while shift + run < size and backwards[run] == backwards[shift + run]:
            run += 1
        runs[shift] = run
        if shift + run > reach:
            start, reach = shift, shift + run
    return np.array(runs[:0:-1], np.intp)
