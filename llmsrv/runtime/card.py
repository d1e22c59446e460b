"""The fixed facts about a loaded model that routes report or act on."""

import os
import time
from dataclasses import dataclass

from llmsrv.engine.request import Pooling
from llmsrv.engine.settings import EngineSettings
from llmsrv.graph.weights import types_text
from llmsrv.models import Model
from llmsrv.runtime.spec import ModelSpec
from llmsrv.system.limits import usable_cores


@dataclass(frozen=True)
class ModelCard:
    aliases: tuple[str, ...]  # the first is the name in replies
    tags: tuple[str, ...]
    path: str
    family: str
    file_format: str
    chat_template: str
    trained_context: int
    width: int
    parameters: int
    file_bytes: int
    weight_types: str
    loaded_at: int

    context_length: int  # the most tokens in one sequence here
    slots: int
    writes_text: bool
    sees_images: bool
    speculates: bool
    pooling: Pooling | None  # None if embeddings are off
    embedding_norm: int
    suffix_first: bool  # in fill-in-the-middle prompts
    prefill_assistant: bool  # a chat's last message is continued if it is the assistant's
    parses_chats: bool
    contended_cores: int  # the machine's, if the model takes them all; else 0

    @property
    def name(self) -> str:
        return self.aliases[0]


def card_of(
    spec: ModelSpec, model: Model, chat_template: str, engine: EngineSettings, *, sees_images: bool, speculates: bool
) -> ModelCard:
    weights = model.graph.weights()
    pooling = model.pooling if spec.pooling is None or spec.pooling == "rank" else spec.pooling
    return ModelCard(
        aliases=spec.alias or (_as_text(model.name),),
        tags=spec.tags,
        path=_as_text(str(model.path)),
        family=model.family,
        file_format="safetensors" if model.path.is_dir() else "gguf",
        chat_template=chat_template,
        trained_context=model.context_length,
        width=model.graph.last_hidden_width,
        parameters=sum(weight.rows * weight.columns for weight in weights),
        file_bytes=sum({id(weight.data): weight.data.nbytes for weight in weights}.values()),
        weight_types=types_text(weights),
        loaded_at=int(time.time()),
        context_length=engine.context_length,
        slots=engine.slots,
        writes_text=model.writes_text,
        sees_images=sees_images,
        speculates=speculates,
        pooling=pooling if spec.embeddings or not (model.writes_text or model.ranker) else None,
        embedding_norm=spec.embd_normalize,
        suffix_first=spec.spm_infill,
        prefill_assistant=spec.prefill_assistant,
        parses_chats=not spec.skip_chat_parsing,
        contended_cores=0 if 0 < spec.threads < usable_cores() else usable_cores(),
    )


def _as_text(name: str) -> str:
    """Makes a file's name valid Unicode, as JSON must be."""
    return os.fsencode(name).decode(errors="replace")
