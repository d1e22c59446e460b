"""Collects what a request wants from its prompt's own rows: their log-probabilities, or an embedding."""

import numpy as np

from llmsrv.backend import Scores
from llmsrv.engine.generation import logprobs_of
from llmsrv.engine.request import Logprobs, Request
from llmsrv.graph import Floats

# Each scored row brings back every logit.
_SCORED_ROWS_PER_STEP = 32


class Readout:
    """Reads each position once and in order, so a replay or another chunk size changes nothing."""

    def __init__(self, request: Request) -> None:
        length = len(request.prompt)
        self._request = request
        self._rows: list[Floats] = []
        self._sum = np.zeros(1)
        self.logprobs: list[Logprobs] = []  # of each prompt token but the first
        self.scores = request.prompt_logprobs
        self.most_rows = _SCORED_ROWS_PER_STEP if self.scores else length
        self.unread = {
            None: range(length - 1 if self.scores else 0),
            "cls": range(1),
            "last": range(length - 1, length),
        }.get(request.pooling, range(length))

    def within(self, start: int, count: int) -> range:
        return range(max(start, self.unread.start), min(start + count, self.unread.stop))

    def add_scores(self, scores: Scores) -> None:
        self.unread = self.unread[1:]
        self.logprobs.append(logprobs_of(self._request.prompt.tokens[len(self.logprobs) + 1], scores))

    def add_last_hidden(self, hidden: Floats) -> None:
        self.unread = self.unread[1:]
        if self._request.pooling == "mean":
            self._sum = self._sum + hidden
        else:
            self._rows.append(hidden.copy())

    def embedding(self) -> Floats | None:
        """Gives [rows, width]: one row, or one for each token if there is no pooling."""
        if self._request.pooling == "mean":
            return (self._sum[None] / len(self._request.prompt)).astype(np.float32)
        return np.stack(self._rows) if self._rows else None
