"""What the sequences of one client request have in common: its choices, or the prompts of its batch."""

import heapq
from dataclasses import dataclass
from itertools import count

from llmsrv.engine.request import Request
from llmsrv.engine.request_memory import Account
from llmsrv.kv.tenants import ANYONE, Tenant

SHORT_PROMPT_TOKENS = 512
SHORT_REPLY_TOKENS = 16

_TOKEN_BYTES = 100  # its id, its text and their places in lists
_LOGPROB_BYTES = 125  # a pair of Python numbers in a list
_SEQUENCE_BYTES = 2048
_PAGE_BYTES = 4096
_REPLY = "its reply", "ask for fewer choices, tokens or log-probabilities"
_CHARGE_BYTES = 256 << 10  # gathered before the account hears of them
_turns = count(1)


@dataclass(slots=True, eq=False)
class Ticket:
    tenant: Tenant = ANYONE
    priority: int = 0  # lower goes first
    is_short: bool = False  # it will be done within a few steps
    account: Account | None = None
    grows: bool = False  # its reply can outgrow one context of plain tokens
    paused: bool = False  # its client is behind with reading; only the event loop writes this
    turn: int = 0  # when it arrived or last got a slot
    _uncharged: int = 0
    _grammar_bytes: int = 0

    @classmethod
    def of(cls, requests: list[Request], tenant: Tenant = ANYONE, account: Account | None = None) -> "Ticket":
        first, alone = requests[0], len(requests) == 1
        brief = first.max_tokens is not None and first.max_tokens <= SHORT_REPLY_TOKENS
        is_short = alone and brief and len(first.prompt) <= SHORT_PROMPT_TOKENS and not first.prompt.media
        grows = not alone or first.keeps_logprobs
        return cls(tenant, first.priority, is_short, account, grows, turn=next(_turns))

    def take_turn(self) -> int:
        self.turn = next(_turns)
        return self.turn

    def note_token(self, request: Request) -> None:
        """Charges for a token that the reply keeps. May raise RequestError or UnavailableError."""
        if self.account is None or not self.grows:
            return
        self._uncharged += token_bytes(request) if request.keeps_logprobs else _TOKEN_BYTES
        if self._uncharged >= _CHARGE_BYTES:
            size, self._uncharged = self._uncharged, 0
            charge_for_reply(self.account, size)

    def note_grammar(self, size: int) -> None:
        """Charges for what the request's grammar has grown by. May raise RequestError or UnavailableError."""
        if self.account and size > self._grammar_bytes:
            more, self._grammar_bytes = size - self._grammar_bytes, size
            self.account.charge(more, "its grammar", "make that less ambiguous")


def token_bytes(request: Request) -> int:
    """Estimates the memory of one token of a reply, with its log-probabilities."""
    if request.logprobs is None:
        return _TOKEN_BYTES
    return _TOKEN_BYTES + _LOGPROB_BYTES * (request.logprobs + 2)


def certain_bytes(requests: list[Request], width: int) -> int:
    """Estimates the memory of what requests give back whatever they generate, embeddings of this width included."""
    size = 0
    for request in requests:
        size += _SEQUENCE_BYTES
        if request.prompt_logprobs:
            size += len(request.prompt) * token_bytes(request)
        if request.pooling == "none":
            size += len(request.prompt) * (_SEQUENCE_BYTES // 16 + 8 * width)  # its rows, and then their copy
        elif request.pooling:
            size += 4 * width
    return size


def working_bytes(requests: list[Request], at_once: int, vocabulary_size: int) -> int:
    """Estimates the memory of the histories and samplers of as many of the requests as can have begun."""
    sampling = requests[0].sampling

    def table_bytes(entries: int) -> int:
        return min(8 * vocabulary_size, _PAGE_BYTES * entries)  # it takes memory only where it is written

    def size(length: int) -> int:
        total = 8 * length + table_bytes(len(sampling.logit_bias))
        if sampling.dry_multiplier > 0:
            total += 8 * length + vocabulary_size
        if sampling.penalizes:
            total += table_bytes(length if sampling.repeat_last_n < 0 else min(length, sampling.repeat_last_n))
        return total

    return sum(map(size, heapq.nlargest(at_once, (len(request.prompt) for request in requests))))


def check_reply_can_fit(requests: list[Request], context_length: int | None, account: Account) -> None:
    """Refuses at once a reply that is sure to outgrow its account. `context_length` is None if the context shifts."""
    size = 0
    for request in requests:
        may_stop = request.stop or request.constraint or request.reasoning
        if request.ignore_eos and request.keeps_logprobs and not may_stop:
            limits = (request.max_tokens, None if context_length is None else context_length - len(request.prompt))
            size += min((limit for limit in limits if limit is not None), default=0) * token_bytes(request)
    account.check_could_hold(size, *_REPLY)


def charge_for_reply(account: Account, size: int) -> None:
    account.charge(size, *_REPLY)
