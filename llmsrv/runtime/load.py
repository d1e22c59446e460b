"""From Settings to a loaded model, and from that to what the routes serve."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llmsrv.backend import PAGE_TOKENS, Runner
from llmsrv.backend.protocols import load_backend
from llmsrv.cli.commands.check import check
from llmsrv.cli.flags import DEFAULT_REPO
from llmsrv.cli.settings import Settings
from llmsrv.engine.draft.model import DraftModel
from llmsrv.engine.service.engine_service import EngineService
from llmsrv.engine.service.slot_actions import SlotActions
from llmsrv.engine.step_loop import EngineSettings
from llmsrv.formats.hub import repositories
from llmsrv.graph import CacheKind, Graph, KvFormat
from llmsrv.graph.fingerprint import fingerprint
from llmsrv.graph.weights import types_text
from llmsrv.http.current_model import Features, ModelCard, Served
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.kv.store.slot_folder import SlotFolder, check_folder
from llmsrv.models import LoadOptions, Model, load_model
from llmsrv.runtime.defaults import Defaults, read_defaults
from llmsrv.runtime.draft import load_draft
from llmsrv.runtime.placement.local import Placed, Placement, place
from llmsrv.runtime.placement.sizing import USUAL_SLOTS, other_bytes
from llmsrv.system.errors import StartupError
from llmsrv.system.limits import usable_cores
from llmsrv.system.units import size_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    model: Model
    defaults: Defaults
    runner: Runner
    draft_model: DraftModel | None
    engine_settings: EngineSettings
    slot_folder: SlotFolder | None
    disk: DiskTier | None


def load(settings: Settings, on_wait: Callable[[str], None] = lambda _: None) -> Loaded:
    """The slow part, which runs off the event loop. `on_wait` hears which workers are yet to join."""
    if settings.backend:
        load_backend(settings.backend)  # a wrong name is refused before any download
    if settings.rpc:
        from llmsrv.runtime.placement import cluster  # one machine need not import it

        cluster.check_cluster_flags(settings)
    if settings.slot_save_path:
        check_folder(settings.slot_save_path)
    model = _load_model(settings)
    if (settings.reranking or settings.pooling == "rank") and not model.ranker:
        flag = "--reranking" if settings.reranking else "--pooling rank"
        raise StartupError(f"{model.name} has no classifier to rank with; use a reranker, or leave out {flag}")
    defaults = read_defaults(settings, model)
    kv_format = KvFormat(settings.cache_type_k, settings.cache_type_v)
    slots = settings.parallel if settings.parallel > 0 else USUAL_SLOTS
    draft_model = load_draft(model, settings, _threads(settings))
    placed = _place(model, settings, slots, kv_format, on_wait)
    runner, pages, others, cell_bytes = placed.runner, placed.pages, placed.other_pools, kv_format.sizes(model.graph)
    storage = _storage(settings, model.graph, kv_format, runner)
    tokens = pages * PAGE_TOKENS
    engine_settings = EngineSettings(
        pages=pages,
        context_length=min(tokens, model.context_length),
        slots=slots,
        step_tokens=others.step_tokens,
        context_shift=settings.context_shift,
        defrag_threshold=settings.defrag_thold,
        most_draft_tokens=settings.draft_max,
        looks_up=settings.draft_lookup,
        other_pools=others,
        can_shift=model.graph.can_shift,
        writes_text=model.writes_text,
        encodes=bool(model.graph.longest_input),
    )
    log.info("model    %s (%s)", model.name, types_text(model.graph.weights()))
    for line in placed.lines:
        log.info("         %s", line)
    log.info(
        "cache    %d tokens (%s once full), shared by %s of up to %d tokens each",
        *(
            tokens,
            size_text(tokens * cell_bytes[CacheKind.FULL] + other_bytes(others, cell_bytes)),
            f"{slots} slot{'s' * (slots != 1)}",
            engine_settings.context_length,
        ),
    )
    if others.window:
        log.info(
            "         %d tokens for the layers that see the last %d", others.window_pages * PAGE_TOKENS, others.window
        )
    if others.states:
        log.info("         %d recurrent states, for running requests and checkpoints", others.states)
    return Loaded(model, defaults, runner, draft_model, engine_settings, *storage)


def _place(model: Model, settings: Settings, slots: int, kv_format: KvFormat, on_wait: Callable[[str], None]) -> Placed:
    context, step_tokens = model.context_length, min(settings.batch_size, settings.ubatch_size)
    if settings.rpc:
        from llmsrv.runtime.placement.cluster import place_on_cluster

        return place_on_cluster(
            model.graph, settings, on_wait, context=context, slots=slots, kv_format=kv_format, step_tokens=step_tokens
        )
    return place(
        model.graph,
        _wish(settings),
        ctx_size=settings.ctx_size,
        context=context,
        slots=slots,
        kv_format=kv_format,
        threads=_threads(settings),
        step_tokens=step_tokens,
    )


def check_devices(settings: Settings) -> bool:
    if settings.rpc:
        raise StartupError("`llmsrv check` tests this machine's devices; leave out --rpc, and run it on each worker")
    model = _load_model(settings)
    return check(model.graph, model.tokenizer, _wish(settings), _threads(settings))


def _load_model(settings: Settings) -> Model:
    model = load_model(_locate(settings), LoadOptions(settings.rope, settings.ctx_size, settings.quantize))
    for warning in model.warnings:
        log.warning("%s", warning)
    return model


def _wish(settings: Settings) -> Placement:
    return Placement(settings.backend, settings.gpu_layers, settings.devices, settings.tensor_split)


def _threads(settings: Settings) -> int | None:
    return settings.threads if settings.threads > 0 else None


def _storage(
    settings: Settings, graph: Graph, kv_format: KvFormat, runner: Runner
) -> tuple[SlotFolder | None, DiskTier | None]:
    slot_path, disk_path = settings.slot_save_path, settings.cache_disk_path
    if not slot_path and not disk_path:
        return None, None
    identity = fingerprint(graph, kv_format, runner.numerics)
    return (
        SlotFolder(slot_path, identity) if slot_path else None,
        DiskTier(disk_path, settings.cache_disk_size << 20, identity, graph.window) if disk_path else None,
    )


def start(settings: Settings, loaded: Loaded) -> Served:
    """Starts the engine, on the event loop that will hear from it."""
    model, weights = loaded.model, loaded.model.graph.weights()
    card = ModelCard(
        aliases=settings.alias or (_as_text(model.name),),
        tags=settings.tags,
        path=_as_text(str(model.path)),
        chat_template=loaded.defaults.template.source,
        trained_context=model.context_length,
        width=model.graph.last_hidden_width,
        parameters=sum(weight.rows * weight.columns for weight in weights),
        file_bytes=sum({id(weight.data): weight.data.nbytes for weight in weights}.values()),
        loaded_at=int(time.time()),
    )
    pooling = model.pooling if settings.pooling is None or settings.pooling == "rank" else settings.pooling
    features = Features(
        metrics=settings.metrics,
        slots=settings.slots,
        ui=settings.ui,
        pooling=pooling if settings.embeddings or not (model.writes_text or model.ranker) else None,
        embedding_norm=settings.embd_normalize,
        suffix_first=settings.spm_infill,
        contended_cores=0 if 0 < settings.threads < usable_cores() else usable_cores(),
    )
    service = EngineService(
        loaded.runner,
        model.tokenizer,
        loaded.engine_settings,
        loaded.disk,
        settings.queue_limit,
        loaded.draft_model,
        tenants=len(set(settings.tenants.values())) or 1,
    )
    actions = SlotActions(service, loaded.slot_folder) if loaded.slot_folder else None
    if loaded.slot_folder and any(tenant.standing == "apart" for tenant in settings.tenants.values()):
        _warn_of_unowned(loaded.slot_folder)
    _, chat, grammars, request = loaded.defaults
    return Served(card, model.tokenizer, chat, grammars, service, actions, features, request, model.ranker)


def _warn_of_unowned(folder: SlotFolder) -> None:
    if count := len(folder.listing()):
        log.warning(
            "%d of the files in --slot-save-path have no owner, so every key may restore them; "
            "move each to tenants/NAME there to make it one tenant's",
            count,
        )


def _as_text(name: str) -> str:
    """A file's name need not be valid Unicode, but JSON must be."""
    return os.fsencode(name).decode(errors="replace")


def _locate(settings: Settings) -> Path:
    # huggingface_hub reads these when it is imported, which it has not been yet.
    os.environ.update({"HF_HUB_OFFLINE": "1"} if settings.offline else {})
    os.environ.update({"HF_TOKEN": settings.hf_token} if settings.hf_token else {})
    if settings.model:
        if repositories.is_repository(str(settings.model)) and not settings.model.parent.exists():
            raise StartupError(f"there is no such file as {settings.model}; for a model on Hugging Face, use -hf")
        return settings.model
    if settings.hf_repo is None:
        log.info("serving the tiny default model, %s; it is quick but often wrong", DEFAULT_REPO)
        log.info("for a better one, try `llmsrv -hf bartowski/Llama-3.2-3B-Instruct-GGUF` or `llmsrv -m FILE.gguf`")
    return repositories.download(DEFAULT_REPO if settings.hf_repo is None else settings.hf_repo, settings.hf_file)
