"""One request's output: what to ask the backend for, what to make of the answer, and when to stop."""

import numpy as np
from numpy.typing import NDArray

from llmsrv.engine.request import Logprobs, Request, StopReason, Token, Vocabulary
from llmsrv.engine.sampling import Sampler, check_sampling
from llmsrv.engine.text import TextStream
from llmsrv.errors import ServerError
from llmsrv.graph import Scores, Want


def mask_without(banned: frozenset[int], vocabulary_size: int) -> NDArray[np.uint32]:
    admitted = np.ones(-(-vocabulary_size // 32) * 32, bool)
    admitted[list(banned)] = False
    return np.packbits(admitted, bitorder="little").view(np.uint32)


def logprobs_of(token: int, scores: Scores) -> Logprobs:
    """For a row that was scored with `Want(top_k=0, report=n)`."""
    assert scores.all_logits is not None
    return _report(token, float(scores.all_logits[token]), scores)


def _report(token: int, logit: float, scores: Scores) -> Logprobs:
    total = scores.log_sum_exp
    others = [(other, value - total) for other, value in zip(scores.report_ids, scores.report_logits, strict=True)]
    return Logprobs(token, logit - total, others)


class Generation:
    def __init__(self, request: Request, vocabulary: Vocabulary, room: int | None) -> None:
        """`room` is how many tokens the window has left, or None if the context shifts."""
        check_sampling(request.sampling, len(vocabulary.pieces))
        self._request = request
        self._vocabulary = vocabulary
        self._room = room
        self._sampler = Sampler(request.sampling)
        self._allowed = mask_without(vocabulary.end_ids, len(vocabulary.pieces)) if request.ignore_eos else None
        self._stream = TextStream(request.stop)
        self.tokens: list[int] = []
        self.texts: list[str] = []
        self.logprobs: list[Logprobs] = []
        self.reason: StopReason | None = None
        self.has_new_line = False

    @property
    def stop_word(self) -> str:
        return self._stream.stop_word or ""

    def want(self, row: int) -> Want:
        return Want(row, self._sampler.top_k, self._allowed, self._request.logprobs)

    def add(self, scores: Scores) -> Token:
        picked = self._sampler.pick(scores, len(self.tokens))
        if picked is None:
            raise ServerError("the model's output is not a number; its file may be damaged, so download it again")
        token, logit = picked
        self.tokens.append(token)
        self.reason = self._end_reason(token)
        silent = self.reason == "eos" or token in self._vocabulary.control_ids
        text = self._stream.add(b"" if silent else self._vocabulary.pieces[token], last=self.reason is not None)
        self.texts.append(text)
        self.has_new_line |= "\n" in text
        if self._stream.stop_word is not None:
            self.reason = "word"
        if self._request.logprobs is None:
            return Token(token, text, None)
        self.logprobs.append(_report(token, logit, scores))
        return Token(token, text, self.logprobs[-1])

    def _end_reason(self, token: int) -> StopReason | None:
        if token in self._vocabulary.end_ids:
            return "eos"
        if len(self.tokens) == self._request.max_tokens:
            return "limit"
        return "window" if len(self.tokens) == self._room else None
