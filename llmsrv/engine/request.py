"""The one request that every dialect is translated to, and the events that answer it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol


class Vocabulary(Protocol):
    @property
    def pieces(self) -> Sequence[bytes]: ...
    @property
    def control_ids(self) -> frozenset[int]: ...
    @property
    def end_ids(self) -> frozenset[int]: ...


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0.8  # 0 or less is greedy
    top_k: int = 40  # 0 or less is all
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None  # None is random


@dataclass(frozen=True, slots=True)
class Request:
    prompt: list[int]
    max_tokens: int | None = None  # 0 only computes the prompt
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # report each token's, with this many alternatives
    stream: bool = False
    slot: int | None = None
    reuse_cache: bool = True
    keep: int = 0  # tokens that a context shift keeps; negative is the whole prompt
    discard: int = 0  # tokens that it drops; 0 is half of the rest


class Logprobs(NamedTuple):
    """Of the model's own distribution, before temperature and filters."""

    token: int
    logprob: float
    alternatives: list[tuple[int, float]]


class Token(NamedTuple):
    """Sent for streamed requests only. `text` leaves out an unfinished character and a possible stop string."""

    id: int
    text: str
    logprobs: Logprobs | None


StopReason = Literal["eos", "word", "limit", "window"]


@dataclass(frozen=True, slots=True)
class Finished:
    reason: StopReason
    stop_word: str
    text: str
    tokens: list[int]
    logprobs: list[Logprobs]
    slot: int
    prompt_tokens: int
    cached_tokens: int  # of the prompt
    held_tokens: int  # in the slot afterwards
    dropped_tokens: int  # by context shifts
    prompt_seconds: float
    generation_seconds: float


Event = Token | Finished | Exception
