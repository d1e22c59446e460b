"""What the routes serve."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from quart import current_app

from llmsrv.chat.template import ChatTemplate
from llmsrv.engine.request import Request, Vocabulary
from llmsrv.engine.service import EngineService
from llmsrv.engine.slot_actions import SlotActions
from llmsrv.errors import UnavailableError

EXTENSION = "llmsrv"


class Tokenizer(Vocabulary, Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def adds_bos(self) -> bool: ...
    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


@dataclass(frozen=True)
class ModelCard:
    aliases: tuple[str, ...]  # the first is the name in replies
    trained_context: int
    width: int
    parameters: int
    file_bytes: int
    loaded_at: int

    @property
    def name(self) -> str:
        return self.aliases[0]


@dataclass(frozen=True)
class Endpoints:
    metrics: bool


@dataclass(frozen=True)
class Served:
    card: ModelCard
    tokenizer: Tokenizer
    template: ChatTemplate
    service: EngineService
    slot_actions: SlotActions | None
    endpoints: Endpoints
    defaults: Request  # from the flags; its max_tokens is a cap


def served() -> Served:
    """Only within a view: a response's generator runs after the context is gone."""
    state: Served | None = current_app.extensions.get(EXTENSION)
    if state is None:
        raise UnavailableError("Loading model")
    return state
