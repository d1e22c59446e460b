"""Matches log-probabilities with the text that is returned, so that their tokens spell exactly that text."""

import codecs
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from llmsrv.engine.request import Finished, Logprobs, Request, Token
from llmsrv.engine.request_memory import Account
from llmsrv.engine.ticket import charge_for_reply, token_bytes
from llmsrv.formats.tokenizer.tokenizer import Tokenizer
from llmsrv.http.responses import Json

_COPIES = 3  # of the tokens that waited, while they become one event
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Entry(NamedTuple):
    """A token's log-probabilities, and those of its bytes that are in the text."""

    step: Logprobs
    piece: bytes


class _Placed(NamedTuple):
    step: Logprobs
    piece: bytes
    places: Sequence[int]  # in the reply's text, of the character that each byte is part of
    start: int
    end: int

    def within(self, start: int, end: int) -> bytes:
        if start <= self.start and self.end <= end:
            return self.piece
        return bytes(byte for byte, place in zip(self.piece, self.places, strict=True) if start <= place < end)


class TokenPlaces:
    """Notes where each token of one choice lies in its text, and keeps the token until that text is accounted for."""

    def __init__(self, request: Request, tokenizer: Tokenizer, account: Account) -> None:
        self._request, self._tokenizer, self._account = request, tokenizer, account
        self._decoder = _Utf8Decoder("replace")
        self._length = 0
        self._charged = 1  # the most that have waited at once
        self.waiting: deque[_Placed] = deque()

    @property
    def held_bytes(self) -> int:
        """Estimates the JSON of the tokens that wait, all of which the next update may settle."""
        return len(self.waiting) * token_bytes(self._request)

    def add(self, step: Logprobs) -> None:
        piece, start = self._request.shown(step.token, self._tokenizer), self._length
        places: Sequence[int]
        if piece.isascii() and not self._decoder.getstate()[0]:
            self._length += len(piece)
            places = range(start, self._length)
        else:
            places = [self._place_of(byte) for byte in piece]
        start, end = (places[0], places[-1] + 1) if places else (start, start)
        self.waiting.append(_Placed(step, piece, places, start, end))
        if len(self.waiting) > self._charged and not self._request.keeps_logprobs:
            self._charged += 1
            charge_for_reply(self._account, _COPIES * token_bytes(self._request))

    def tokens_of(self, finished: Finished) -> Iterator[str]:
        """Adds the tokens of a reply that was not streamed, one at a time, and yields the text of each."""
        for step in finished.logprobs:
            start = self._length
            self.add(step)
            yield finished.text[start : self._length]

    def _place_of(self, byte: int) -> int:
        self._length += len(self._decoder.decode(bytes([byte])))
        return self._length if self._decoder.getstate()[0] else self._length - 1


class TextLogprobs:
    """Gives a text completion's entries. Every token before a stop string has one, even if it shows no text."""

    def __init__(self, request: Request, tokenizer: Tokenizer, account: Account) -> None:
        self.places = TokenPlaces(request, tokenizer, account)
        self._sent = 0

    def entries(self, update: Token | Finished) -> list[Entry]:
        """Gives the entries that an update settles. Those of text that a stream holds back come later."""
        waiting = self.places.waiting
        if isinstance(update, Token):
            if update.logprobs is None:
                return []
            self.places.add(update.logprobs)
            self._sent += len(update.text)
            return self._up_to(self._sent)
        end = len(update.text)
        entries = []
        for _ in self.places.tokens_of(update):
            entries += self._up_to(end)
        rest = [Entry(each.step, each.within(0, end)) for each in waiting]
        waiting.clear()
        return entries + [entry for entry in rest if entry.piece or update.reason != "word"]

    def _up_to(self, end: int) -> list[Entry]:
        waiting, entries = self.places.waiting, []
        while waiting and waiting[0].end <= end:
            placed = waiting.popleft()
            entries.append(Entry(placed.step, placed.piece))
        return entries


def logprobs_json(entries: Iterable[Entry], job: Request, tokenizer: Tokenizer) -> Iterator[Json]:
    name = "prob" if job.post_sampling_probs else "logprob"

    def described(token: int, value: float, piece: bytes) -> Json:
        return {"id": token, "token": piece.decode(errors="replace"), "bytes": list(piece), name: value}

    def others(step: Logprobs) -> list[Json]:
        return [described(token, value, tokenizer.pieces[token]) for token, value in step.alternatives]

    return (described(step.token, step.logprob, piece) | {f"top_{name}s": others(step)} for step, piece in entries)
