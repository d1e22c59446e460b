"""The fixed facts about a loaded model that routes report or act on. They are small, and outlast an unload."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass

from llmsrv.engine.request import Pooling, Request
from llmsrv.engine.settings import EngineSettings
from llmsrv.graph.weights import types_text
from llmsrv.models import Model
from llmsrv.runtime.adapters import with_names
from llmsrv.runtime.defaults import Defaults
from llmsrv.runtime.spec import ModelSpec
from llmsrv.system.limits import usable_cores


@dataclass(frozen=True)
class ModelCard:
    aliases: tuple[str, ...]  # the first is the name in replies
    tags: tuple[str, ...]
    adapter_names: tuple[str, ...]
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
    vocabulary_kind: str
    vocabulary_size: int
    bos_token: str
    eos_token: str
    chat_capabilities: Mapping[str, object]
    chat_format: str
    defaults: Request

    context_length: int  # the most tokens in one sequence here
    slots: int
    writes_text: bool
    ranks: bool
    reasons: bool
    infills: bool
    saves_slots: bool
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
    spec: ModelSpec,
    model: Model,
    defaults: Defaults,
    engine: EngineSettings,
    *,
    sees_images: bool,
    speculates: bool,
) -> ModelCard:
    weights, tokenizer = model.graph.weights(), model.tokenizer
    bos, eos = ("" if token is None else tokenizer.decode([token]) for token in (tokenizer.bos_id, tokenizer.eos_id))
    pooling = model.pooling if spec.pooling is None or spec.pooling == "rank" else spec.pooling
    return ModelCard(
        aliases=spec.alias or (as_text(model.name),),
        tags=spec.tags,
        adapter_names=tuple(each.name for each in with_names(spec.adapters, spec.alias or (model.name,))),
        path=as_text(str(model.path)),
        family=model.family,
        file_format="safetensors" if model.path.is_dir() else "gguf",
        chat_template=defaults.template.source,
        trained_context=model.context_length,
        width=model.graph.last_hidden_width,
        parameters=sum(weight.rows * weight.columns for weight in weights),
        file_bytes=sum({id(weight.data): weight.data.nbytes for weight in weights}.values()),
        weight_types=types_text(weights),
        loaded_at=int(time.time()),
        vocabulary_kind=tokenizer.kind,
        vocabulary_size=len(tokenizer.pieces),
        bos_token=bos,
        eos_token=eos,
        chat_capabilities=defaults.chat(None).capabilities,
        chat_format=defaults.chat(None).format_name,
        defaults=defaults.request,
        context_length=engine.context_length,
        slots=engine.slots,
        writes_text=model.writes_text,
        ranks=model.ranker is not None,
        saves_slots=engine.saves_slots,
        sees_images=sees_images,
        speculates=speculates,
        reasons=defaults.chat(None).reasons,
        infills=tokenizer.infill_ids.keys() >= {"prefix", "suffix", "middle"},
        pooling=pooling if spec.embeddings or not (model.writes_text or model.ranker) else None,
        embedding_norm=spec.embd_normalize,
        suffix_first=spec.spm_infill,
        prefill_assistant=spec.prefill_assistant,
        parses_chats=not spec.skip_chat_parsing,
        contended_cores=0 if 0 < spec.threads < usable_cores() else usable_cores(),
    )


def as_text(name: str) -> str:
    """Makes a file's name valid Unicode, as JSON must be."""
    return os.fsencode(name).decode(errors="replace")
