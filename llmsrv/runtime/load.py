"""Loads a model onto its devices and starts its engine."""

import gc
import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import anyio.to_thread

from llmsrv.backend import PAGE_TOKENS, Runner
from llmsrv.backend.protocols import load_backend
from llmsrv.engine.draft.drafter import Drafter
from llmsrv.engine.draft.lookup import with_lookup
from llmsrv.engine.images.encoder import CompiledTower
from llmsrv.engine.service.engine_service import EngineService
from llmsrv.engine.service.slot_actions import SlotActions
from llmsrv.engine.settings import EngineSettings
from llmsrv.graph import CacheKind, Graph, KvFormat
from llmsrv.graph.fingerprint import Fingerprint, fingerprint, sight_digest
from llmsrv.graph.weights import types_text
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.kv.store.ram_tier import ParkedCache
from llmsrv.kv.store.slot_folder import SlotFolder, check_folder
from llmsrv.kv.tenants import ANYONE, Tenant
from llmsrv.media.processor import ImageProcessor
from llmsrv.models import Model
from llmsrv.runtime.adapters import Adapters, open_adapters
from llmsrv.runtime.card import ModelCard, card_of
from llmsrv.runtime.defaults import Defaults, read_defaults
from llmsrv.runtime.draft import find_draft, load_draft
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.runtime.locate import open_model
from llmsrv.runtime.mtp import choose_mtp_of, load_mtp
from llmsrv.runtime.placement.demand import Demand
from llmsrv.runtime.placement.local import Placed, Plan, check_fit, place, plan
from llmsrv.runtime.placement.room import HOST
from llmsrv.runtime.placement.sizing import USUAL_SLOTS, other_bytes
from llmsrv.runtime.placement.tower import TOWER_KV, TowerPlan
from llmsrv.runtime.projector import find_sight, open_sight
from llmsrv.runtime.spec import ModelSpec
from llmsrv.system.errors import PastRamError, StartupError
from llmsrv.system.units import counted, size_text

log = logging.getLogger(__name__)

_BYTES_PER_PIECE = 1024  # roughly, for the tokenizer and the index of the vocabulary that grammars use


@dataclass(frozen=True)
class _Parts:
    model: Model
    card: ModelCard
    defaults: Defaults
    runner: Runner
    drafters: list[Drafter]
    settings: EngineSettings
    slot_folder: SlotFolder | None
    disk: DiskTier | None
    tower: CompiledTower | None
    images: ImageProcessor | None
    adapters: Adapters


async def load(
    spec: ModelSpec,
    tenants: Collection[Tenant] = (ANYONE,),
    on_wait: Callable[[str], None] = lambda _: None,
    parked: ParkedCache | None = None,
) -> LoadedModel:
    """Loads a model on a thread, or raises StartupError or BackendError and keeps nothing.

    `tenants` share its queue. `on_wait` hears, on that thread, which of a cluster's workers are yet to join.
    `parked` has the prompt cache of its last load, and takes that of this one.
    """
    parts = await anyio.to_thread.run_sync(_load_parts, spec, tenants, on_wait, parked, abandon_on_cancel=True)
    model, card, settings = parts.model, parts.card, parts.settings
    service = EngineService(
        parts.runner, model.tokenizer, settings, parts.disk, spec.queue_limit, parts.drafters, len(tenants), parts.tower
    )
    if parked:
        service.take_over(parked)
    actions = SlotActions(service, parts.slot_folder) if parts.slot_folder else None
    gc.freeze()  # or each full collection would walk the vocabulary and stall the streams
    return LoadedModel(
        card, model.tokenizer, model.ranker, parts.defaults, service, actions, parts.images, parts.adapters
    )


def _load_parts(
    spec: ModelSpec, tenants: Collection[Tenant], on_wait: Callable[[str], None], parked: ParkedCache | None
) -> _Parts:
    _check_before_downloading(spec)
    model = open_model(spec, partial(check_model, spec))
    _check_ranker(spec, model)
    graph, adapters = open_adapters(spec, model)
    adapted = replace(model, graph=graph)
    defaults = read_defaults(spec, model)
    spec.placement.room.set_aside({HOST: _BYTES_PER_PIECE * len(model.tokenizer.pieces)})
    drafters: list[Drafter] = []
    with ExitStack() as on_failure:
        if isinstance(named_draft := find_draft(model, spec), Model):
            drafters.append(load_draft(named_draft, model, spec))
            on_failure.callback(drafters[0].close)
        sight = find_sight(spec, model, partial(check_room, spec, adapted))
        tower_plan, tower = sight.plan if sight else None, None
        if tower_plan and spec.cluster.workers:  # before a worker on this machine offers what is free
            tower = _compiled(tower_plan, spec, on_failure)
        demand = demand_of(spec, adapted, tower_plan)
        if mtp := choose_mtp_of(model, spec, named_draft, graph, demand):
            drafters.insert(0, load_mtp(mtp, model, spec))
            on_failure.callback(drafters[0].close)
        placed = _place(graph, spec, demand, on_wait)
        on_failure.callback(placed.runner.close)
        if tower_plan and not tower:
            tower = _compiled(tower_plan, spec, on_failure)
        slot_folder = disk = None
        if parked or spec.slot_save_path or spec.cache_disk_path:
            identity = _identity(model, demand.kv_format, placed.runner, tower, spec.placement.weights.folder)
            slot_folder, disk = _storage(spec, model, identity, adapters)
            if parked:
                parked.keep_only_for(identity)
        on_failure.pop_all()
    if spec.draft_max and (not spec.draft_types or "ngram" in spec.draft_types):
        drafters = with_lookup(drafters)
    settings = EngineSettings(
        pages=placed.pages,
        context_length=min(placed.pages * PAGE_TOKENS, demand.context),
        slots=demand.slots,
        step_tokens=demand.step_tokens,
        context_shift=spec.context_shift,
        defrag_threshold=spec.defrag_thold,
        most_draft_tokens=spec.draft_max,
        other_pools=placed.other_pools,
        can_shift=model.graph.can_shift,
        writes_text=model.writes_text,
        encodes=bool(model.graph.longest_input),
        has_rope_axes=model.graph.has_rope_axes,
        whole_tiles=model.graph.needs_whole_images,
        saves_slots=bool(slot_folder),
    )
    _announce(spec, model, placed, settings, demand.kv_format)
    for number, adapter in enumerate(adapters.loaded):
        log.info("adapter  %d is %s, at scale %g", number, adapter.name, adapters.scales(ANYONE).get(number, 0))
    if sight and tower:
        sight.announce(tower.runner.description)
    if model.writes_text and not model.ranker:
        log.info("chat     tool calls in the %s format", defaults.chat(None).format_name)
    if slot_folder and any(tenant.standing == "apart" for tenant in tenants):
        _warn_of_unowned(slot_folder)
    images = sight.projector.processor if sight else None
    card = card_of(spec, model, defaults, settings, sees_images=bool(tower), speculates=bool(drafters))
    return _Parts(model, card, defaults, placed.runner, drafters, settings, slot_folder, disk, tower, images, adapters)


def _compiled(tower_plan: TowerPlan, spec: ModelSpec, on_failure: ExitStack) -> CompiledTower:
    tower_plan.book(spec.placement.room)
    tower = tower_plan.compile(spec.chosen_threads, spec.placement.weights)
    on_failure.callback(tower.runner.close)
    return tower


def check_model(spec: ModelSpec, model: Model) -> None:
    """Refuses a model that the load would refuse, without reading its weights, or raises PastRamError."""
    _check_ranker(spec, model)
    model = replace(model, graph=open_adapters(spec, model)[0])
    if spec.mmproj and spec.mmproj.exists():
        open_sight(spec, model, spec.mmproj, partial(check_room, spec, model), log.debug)
    else:
        check_room(spec, model, None)
    if not spec.cluster.workers:
        _check_speed(plan(model.graph, spec.placement, demand_of(spec, model, None), log.debug))


def _check_speed(made: Plan) -> None:
    """Lets a model pass whose weights outgrow RAM, if those that one token reads do not, as in a mixture of experts."""
    from llmsrv.runtime.placement.estimate import traffic  # only a download needs it

    on_disk, weight_bytes = made.paged
    if on_disk and traffic(made, 0).ram_bytes > weight_bytes - on_disk:
        raise PastRamError(
            f"only {size_text(weight_bytes - on_disk)} of its {size_text(weight_bytes)} of weights fit in RAM, "
            "so every token would wait for the disk"
        )


def check_room(spec: ModelSpec, model: Model, tower: TowerPlan | None) -> None:
    if spec.cluster.workers:
        from llmsrv.runtime.placement.cluster import check_caps

        check_caps(model.graph, spec.cluster)
    else:
        check_fit(model.graph, spec.placement, demand_of(spec, model, tower))


def demand_of(spec: ModelSpec, model: Model, tower: TowerPlan | None) -> Demand:
    return Demand(
        ctx_size=spec.ctx_size,
        context=min(model.context_length, spec.slot_ctx_size or model.context_length),
        slots=slot_count(spec),
        kv_format=KvFormat(spec.cache_type_k, spec.cache_type_v),
        step_tokens=min(spec.batch_size, spec.ubatch_size),
        longest_image=tower.tower.most_tokens if tower and model.graph.needs_whole_images else 0,
        reserved=tower.reserved if tower else {},
    )


def _check_ranker(spec: ModelSpec, model: Model) -> None:
    if (spec.reranking or spec.pooling == "rank") and not model.ranker:
        flag = "--reranking" if spec.reranking else "--pooling rank"
        raise StartupError(f"{model.name} has no classifier to rank with; use a reranker, or leave out {flag}")


def slot_count(spec: ModelSpec) -> int:
    return spec.parallel if spec.parallel > 0 else USUAL_SLOTS


def _check_before_downloading(spec: ModelSpec) -> None:
    if spec.placement.backend:
        load_backend(spec.placement.backend)
    if spec.cluster.workers:
        from llmsrv.runtime.placement.cluster import check_cluster_flags  # one machine need not import it

        check_cluster_flags(spec.cluster, spec.placement)
    if spec.slot_save_path:
        check_folder(spec.slot_save_path)
    if spec.mmproj and not spec.mmproj_url and not spec.mmproj.exists():
        raise StartupError(f"--mmproj: there is no such file as {spec.mmproj}; check the path")


def _place(graph: Graph, spec: ModelSpec, demand: Demand, on_wait: Callable[[str], None]) -> Placed:
    if spec.cluster.workers:
        from llmsrv.runtime.placement.cluster import place_on_cluster

        return place_on_cluster(graph, spec.cluster, spec.placement, on_wait, demand, spec.chosen_threads)
    return place(graph, spec.placement, demand, spec.chosen_threads)


def _identity(
    model: Model, kv_format: KvFormat, runner: Runner, tower: CompiledTower | None, cache: Path | None
) -> Fingerprint:
    identity = fingerprint(model.graph, kv_format, runner.numerics, model.stored_graph, cache)
    if tower:
        sight = sight_digest(model.graph, tower.tower, TOWER_KV, tower.runner.numerics, cache)
        identity = replace(identity, sight=sight)
    return identity


def _storage(
    spec: ModelSpec, model: Model, identity: Fingerprint, adapters: Adapters
) -> tuple[SlotFolder | None, DiskTier | None]:
    slot_path, disk_path = spec.slot_save_path, spec.cache_disk_path
    return (
        SlotFolder(slot_path, identity, [each.digest for each in adapters.loaded]) if slot_path else None,
        DiskTier(disk_path, spec.cache_disk_size << 20, identity, model.graph.window) if disk_path else None,
    )


def _announce(spec: ModelSpec, model: Model, placed: Placed, settings: EngineSettings, kv_format: KvFormat) -> None:
    tokens, others, cell_bytes = placed.pages * PAGE_TOKENS, placed.other_pools, kv_format.sizes(model.graph)
    log.info("model    %s (%s)", model.name, types_text(model.graph.weights()))
    for line in placed.lines:
        log.info("         %s", line)
    size = size_text(tokens * cell_bytes[CacheKind.FULL] + other_bytes(others, cell_bytes))
    log.info(
        "cache    %d tokens (%s once full), shared by %s of up to %d tokens each",
        *(tokens, size, counted(settings.slots, "slot"), settings.context_length),
    )
    if others.window:
        window_tokens = others.window_pages * PAGE_TOKENS
        log.info("         %d tokens for the layers that see the last %d", window_tokens, others.window)
    if others.states:
        log.info("         %d recurrent states, for running requests and checkpoints", others.states)
    if spec.cache_disk_path:
        log.info("         up to %s more on disk, in %s", size_text(spec.cache_disk_size << 20), spec.cache_disk_path)


def _warn_of_unowned(folder: SlotFolder) -> None:
    if count := len(folder.listing()):
        log.warning(
            "%d of the files in --slot-save-path have no owner, so every key may restore them; "
            "move each to tenants/NAME there to make it one tenant's",
            count,
        )
