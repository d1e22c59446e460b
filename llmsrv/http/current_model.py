"""What the routes serve."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from quart import current_app

from llmsrv.chat.chat import Chat
from llmsrv.chat.conversation import ReasoningFormat
from llmsrv.engine.request import Pooling, Request
from llmsrv.engine.service.engine_service import EngineService
from llmsrv.engine.service.slot_actions import SlotActions
from llmsrv.grammar.grammars import Grammars
from llmsrv.grammar.vocabulary import Vocabulary
from llmsrv.graph import Floats
from llmsrv.system.errors import UnavailableError

EXTENSION = "llmsrv"
AWAITED = "llmsrv.awaited"  # what loading waits for


class Tokenizer(Vocabulary, Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def bos_id(self) -> int | None: ...
    @property
    def eos_id(self) -> int | None: ...
    @property
    def adds_bos(self) -> bool: ...
    @property
    def infill_ids(self) -> Mapping[str, int]: ...
    def encode(
        self, text: str, *, add_special: bool, parse_special: bool, markers: Mapping[int, int] | None = None
    ) -> list[int]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class Ranker(Protocol):
    @property
    def pooling(self) -> Pooling: ...
    def prompt(self, query: str, document: str) -> tuple[list[int], int | None]: ...
    def score(self, state: Floats) -> float: ...


@dataclass(frozen=True)
class ModelCard:
    aliases: tuple[str, ...]  # the first is the name in replies
    tags: tuple[str, ...]
    path: str
    chat_template: str
    trained_context: int
    width: int
    parameters: int
    file_bytes: int
    loaded_at: int

    @property
    def name(self) -> str:
        return self.aliases[0]


@dataclass(frozen=True)
class Features:
    metrics: bool
    slots: bool
    ui: bool
    pooling: Pooling | None  # None if embeddings are off
    embedding_norm: int
    suffix_first: bool  # in fill-in-the-middle prompts
    contended_cores: int  # the machine's, if the model takes them all; else 0


@dataclass(frozen=True)
class Served:
    card: ModelCard
    tokenizer: Tokenizer
    chat: Callable[[ReasoningFormat | None], Chat]  # None is the format from the flags
    grammars: Grammars
    service: EngineService
    slot_actions: SlotActions | None
    features: Features
    defaults: Request  # from the flags; its max_tokens is a cap
    ranker: Ranker | None

    @property
    def context_length(self) -> int:
        return self.service.engine.settings.context_length

    @cached_property
    def token_ids(self) -> list[int]:
        """Has one object for each id. Prompts that share them take a fifth of the memory."""
        return list(range(len(self.tokenizer.pieces)))

    @cached_property
    def longest_piece(self) -> int:
        return max(map(len, self.tokenizer.pieces))


def served() -> Served:
    """Only within a view: a response's generator runs after the context is gone."""
    state: Served | None = current_app.extensions.get(EXTENSION)
    if state is None:
        awaited = current_app.extensions.get(AWAITED)
        raise UnavailableError(f"Loading model; waiting for {awaited}" if awaited else "Loading model")
    return state
