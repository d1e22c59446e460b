"""The registry's record of one model. Only the registry changes it."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, get_args

from llmsrv.engine.snapshot import Snapshot
from llmsrv.kv.store.ram_tier import ParkedCache
from llmsrv.runtime.adapters import Adapters, DefaultScales
from llmsrv.runtime.card import ModelCard
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.runtime.offer import Offer

State = Literal["unloaded", "downloading", "loading", "loaded", "sleeping"]
# A load waits for those before it, reads the files' headers, waits for other models to leave, and takes the weights.
Stage = Literal["queue", "files", "memory", "weights"]
STAGES: tuple[Stage, ...] = get_args(Stage)
Reason = Literal["evicted", "idle", "asked"]


@dataclass(eq=False)
class Entry:
    offer: Offer
    parked: ParkedCache
    state: State = "unloaded"
    stage: Stage = "queue"  # while it is loading
    model: LoadedModel | None = None
    card: ModelCard | None = None  # of its last load
    adapters: Adapters | None = None  # of its last load
    last_snapshot: Snapshot | None = None  # from when it was last unloaded
    memory: Counter[str] = field(default_factory=Counter)  # the bytes that it has booked, by memory
    failure: str | None = None  # of its last load
    failed_at: float = 0.0
    loads: int = 0
    default_scales: DefaultScales = field(default_factory=dict)  # of its adapters; they outlast an unload

    holders: int = 0  # requests that are using it
    waiters: dict[asyncio.Future[LoadedModel], str] = field(default_factory=dict)  # each with its tenant
    is_asked_for: bool = False  # to be loaded even if no request waits
    is_removed: bool = False
    leaving: Reason | None = None  # it takes no new request, and is unloaded after the last
    keep_alive: float | None = None  # as its last request gave it
    last_used: float = 0.0
    turn_ends: float = 0.0  # until then, it is not evicted while it is in use
    task: asyncio.Task[None] | None = None  # that loads or unloads it, or erases what it has parked
    timer: asyncio.TimerHandle | None = None  # that puts it to sleep
    expires_at: float | None = None  # when the timer will, in Unix time

    @property
    def names(self) -> tuple[str, ...]:
        return self.offer.spec.alias or (self.card.aliases if self.card else ())

    @property
    def name(self) -> str:
        return next(iter(self.names), "the model")

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return self.card.adapter_names if self.card else tuple(each.name for each in self.offer.spec.adapters)

    @property
    def progress(self) -> float:
        """Gives the share of a load's stages that are done."""
        return STAGES.index(self.stage) / len(STAGES)

    @property
    def is_wanted(self) -> bool:
        return not self.is_removed and (self.is_asked_for or bool(self.waiters))

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self.holders else time.monotonic() - self.last_used

    def snapshot(self) -> Snapshot | None:
        """Describes its engine, or the last one as it was left."""
        return self.model.snapshot() if self.model else self.last_snapshot
