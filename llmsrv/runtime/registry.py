"""The models that one server offers. A request holds the one that it names, and that is loaded if need be."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Protocol

import anyio.to_thread

from llmsrv.formats.hub.repositories import is_well_named
from llmsrv.kv.store.ram_tier import ParkedCache
from llmsrv.kv.tenants import ANYONE, Tenant
from llmsrv.runtime.downloads import Download
from llmsrv.runtime.entry import Entry
from llmsrv.runtime.events import Event, Events
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.runtime.names import is_near_miss, listed
from llmsrv.runtime.offer import Offer, Rules
from llmsrv.runtime.parked_slots import check_parked_slot, erase_parked
from llmsrv.runtime.residence import Residence, failure_of, ram_bytes
from llmsrv.runtime.sources import delete_from_cache
from llmsrv.runtime.spec import ModelSpec
from llmsrv.system.errors import (
    BackendError,
    ConflictError,
    NotFoundError,
    RequestError,
    ServerError,
    StartupError,
    UnavailableError,
)

log = logging.getLogger(__name__)

_USUAL_SHARERS = 4
_RETRY_SECONDS = 10  # in which requests for a model that failed get the same answer, and start no other load
_MOST_DOWNLOADS = 4
_LOOK_SECONDS = 0.02


class Catalog(Protocol):
    """Knows where the models come from. Both methods may read files, and raise StartupError."""

    def offers(self) -> list[Offer]: ...

    def spec_for(self, repo: str) -> ModelSpec:
        """Gives the settings with which a client's download is checked and fetched."""


class Registry:
    """Make it on the event loop, and use it only there."""

    def __init__(self, catalog: Catalog, rules: Rules, tenants: Collection[Tenant] = (ANYONE,)) -> None:
        offers = catalog.offers()
        self.rules = rules
        self.events = Events()
        sharers = max(1, min(rules.most_loaded or _USUAL_SHARERS, len(offers) or _USUAL_SHARERS))
        self._residence = Residence(rules, tenants, sharers, self.events)
        self.ledger, self.tier, self.downloads = self._residence.ledger, self._residence.tier, self._residence.downloads
        self.entries: list[Entry] = []
        self._by_name: dict[str, Entry] = {}
        self._catalog = catalog
        self._reading = asyncio.Lock()
        self._fetching: set[asyncio.Task[None]] = set()
        self._is_started = False
        self._take(offers)

    @property
    def is_router(self) -> bool:
        return self.rules.is_router

    @property
    def is_stopping(self) -> bool:
        return self._residence.refusal is not None

    @property
    def default(self) -> Entry | None:
        """Gives the model for requests that name none: the first of the command line's, or the only one."""
        offered = self.offered
        return offered[0] if len(offered) == 1 or (offered and offered[0].offer.source == "flags") else None

    @property
    def offered(self) -> list[Entry]:
        """Gives the models that lists show."""
        return [each for each in self.entries if not each.offer.hidden]

    @property
    def loaded(self) -> list[LoadedModel]:
        return [each.model for each in self.ledger.residents if each.model]

    async def start(self) -> None:
        """Loads the only model, and raises if that fails. A router loads those that should be ready, and goes on."""
        if self.is_router:
            wanted = [each for each in self.entries if each.offer.pinned or each.offer.load_on_startup]
            for entry in sorted(wanted, key=lambda each: not each.offer.pinned)[: self.rules.most_loaded or None]:
                self.load(entry)
                await _settled(entry)
        else:
            self.entries[0].is_asked_for = True
            await self._residence.load(self.entries[0])
            self._residence.attend(self.entries[0])
        self._is_started = True

    def check_started(self) -> None:
        if not self._is_started:
            awaited = self._residence.awaited
            raise UnavailableError(f"Loading model; waiting for {awaited}" if awaited else "Loading model")

    def knows(self, name: str) -> bool:
        if self.is_router:
            return self._named(name) is not None
        only = self.entries[0]
        return self._named(name) is not None or name in (*only.names, *only.adapter_names)

    def find(self, name: str | None) -> Entry:
        if self.is_router:
            entry = self._named(name) if name else self.default
        else:
            entry = None if name and self._is_mistyped(name) else self.entries[0]
        if entry:
            return entry
        offered = self.offered
        names = [each.name for each in offered] + [adapter for each in offered for adapter in each.adapter_names]
        hint = f"give one of: {listed(names)}" if names else "this server has no models yet"
        if not name:
            raise RequestError(f"the request names no `model`; {hint}")
        raise NotFoundError(f"no model is named {name[:200]!r}; {hint}")

    async def hold(
        self, entry: Entry, tenant: Tenant = ANYONE, *, keep_alive: float | None = None, autoload: bool | None = None
    ) -> LoadedModel:
        """Waits for the model, which then stays loaded until `release`.

        `keep_alive` is the seconds for which it stays after its last request; None leaves that to its flags.
        """
        if entry.model and not entry.leaving:
            entry.holders += 1
            entry.keep_alive = keep_alive
            self._residence.attend(entry)
            return entry.model
        self._check_may_wait(entry, tenant, self.rules.autoload if autoload is None else autoload)
        waiter: asyncio.Future[LoadedModel] = asyncio.get_running_loop().create_future()
        entry.waiters[waiter], entry.keep_alive = tenant.name, keep_alive
        self._residence.attend(entry)
        try:
            return await waiter
        except asyncio.CancelledError:
            entry.waiters.pop(waiter, None)
            if waiter.done() and not waiter.cancelled() and not waiter.exception():
                self.release(entry)
            raise

    def release(self, entry: Entry) -> None:
        entry.holders -= 1
        entry.last_used = time.monotonic()
        self._residence.attend(entry)

    def load(self, entry: Entry) -> None:
        """Starts to load a model, unless it is loaded and stays so."""
        entry.is_asked_for, entry.keep_alive = True, None
        self._residence.attend(entry)

    async def unload(self, entry: Entry) -> None:
        """Unloads a model. If it has running requests, this returns at once, and the model goes after the last."""
        if entry.offer.pinned:
            raise ConflictError(f"{entry.name} is pinned; restart the server without the pin to unload it")
        was_loaded = entry.state == "loaded"
        self._dismiss(entry)
        if was_loaded and entry.task:
            await asyncio.wait([entry.task])

    async def erase(self, entry: Entry, number: int, tenant: Tenant = ANYONE, conversation: str | None = None) -> int:
        """Erases a slot and gives its length. It loads nothing, but waits for a load or an unload that has begun."""
        check_parked_slot(entry, number)
        while entry.task or (entry.model and entry.leaving):
            if self._residence.refusal:
                raise UnavailableError(self._residence.refusal)
            await (asyncio.wait([entry.task]) if entry.task else asyncio.sleep(_LOOK_SECONDS))
        if not entry.model:
            erase = partial(erase_parked, entry, number, tenant, conversation)
            erased = await self._residence.while_unloaded(entry, erase)
            log.info("slot %d of %s: erased %d tokens", number, entry.name, erased)
            return erased
        model = await self.hold(entry, tenant)
        try:
            if not model.slot_actions:
                raise UnavailableError(f"the flags of {entry.name} have just changed; try again")
            return await model.slot_actions.erase(number, tenant, conversation)
        finally:
            self.release(entry)

    async def wait_until_parked(self, entry: Entry) -> None:
        """Waits for an unload that has begun, during which neither the model nor the RAM tier has its slots."""
        while entry.state == "loaded" and not entry.model and entry.task:
            await asyncio.wait([entry.task])

    async def reload(self) -> None:
        """Reads the sources again. A model that has changed or gone is unloaded."""
        async with self._reading:
            try:
                offers = await anyio.to_thread.run_sync(self._catalog.offers)
            except StartupError as error:
                raise ServerError(f"the list of models stays as it was: {error}") from error
            self._take(offers)
        self.events.send(Event("models_reload", "*"))

    def download(self, repo: str) -> None:
        """Starts to download a GGUF model into the cache."""
        if not is_well_named(repo) or len(repo) > 256:
            raise RequestError("`model` is not a repository's name; write it as owner/repo or owner/repo:quant")
        if repo in self.downloads.running:
            return
        if len(self._fetching) >= _MOST_DOWNLOADS:
            raise UnavailableError(f"{_MOST_DOWNLOADS} downloads are running; try again when one has ended")
        self.downloads.running[repo] = Download()
        task = asyncio.create_task(self._download(repo), context=Context())
        self._fetching.add(task)
        task.add_done_callback(self._fetching.discard)

    async def delete(self, entry: Entry) -> None:
        """Deletes a model's files from the download cache. Its running requests go on."""
        if entry.offer.source != "cache" or entry.offer.pinned:
            raise RequestError(f"{entry.name} is named in the server's settings; only a cached model can be deleted")
        await anyio.to_thread.run_sync(delete_from_cache, entry.offer.spec)
        await self.reload()

    def set_tenants(self, tenants: Collection[Tenant]) -> None:
        """Shares each model's queue among these from now on."""
        self._residence.tenants[:] = tenants  # in place, for a load that has begun
        for model in self.loaded:
            model.share_queue(len(tenants))

    def refuse_new(self, reason: str) -> None:
        self._residence.refusal = reason
        self.events.close()
        for entry in self.entries:
            self._residence.refuse_waiters(entry, partial(UnavailableError, reason))
        for model in self.loaded:
            model.refuse_new(reason)

    def _named(self, name: str) -> Entry | None:
        return self._by_name.get(name) or self._by_name.get(name.removesuffix(":latest"))  # as Ollama's clients add

    def _is_mistyped(self, name: str) -> bool:
        """Says whether a name was meant for one of the only model's adapters, and would get the default scales."""
        only = self.entries[0]
        if not only.adapter_names or self.knows(name) or self.knows(name.removesuffix(":latest")):
            return False
        return is_near_miss(name, only.adapter_names, only.names)

    def _check_may_wait(self, entry: Entry, tenant: Tenant, autoload: bool) -> None:
        if self._residence.refusal:
            raise UnavailableError(self._residence.refusal)
        if entry.is_removed:
            raise NotFoundError(f"{entry.name} has been removed; see GET /models")
        if not autoload and (entry.state == "unloaded" or entry.leaving in ("asked", "evicted")):
            raise RequestError(f"{entry.name} is not loaded; load it with POST /models/load, or add ?autoload=true")
        if entry.failure and entry.state == "unloaded" and time.monotonic() < entry.failed_at + _RETRY_SECONDS:
            raise failure_of(entry)
        if sum(1 for name in entry.waiters.values() if name == tenant.name) >= max(1, entry.offer.spec.queue_limit):
            raise UnavailableError(f"the queue for {entry.name} is full; try again, or raise --queue-limit")

    def _dismiss(self, entry: Entry) -> None:
        entry.is_asked_for = False
        self._residence.dismiss(entry, "asked")

    async def _download(self, repo: str) -> None:
        try:
            spec = self._residence.for_checking(self._catalog.spec_for(repo))
            await self.downloads.fetch(repo, spec, only_gguf=True)  # the cache lists no others
            await self.reload()
        except Exception as error:
            is_known = isinstance(error, StartupError | BackendError | ServerError)
            log.error("cannot download %s: %s", repo, error, exc_info=not is_known)
            self.events.send(Event("download_failed", repo, failure=str(error) if is_known else "see the server's log"))
        else:
            self.events.send(Event("download_finished", repo))

    def _take(self, offers: list[Offer]) -> None:
        known, self.entries = {each.name: each for each in self.entries}, []
        for offer in offers:
            entry = known.pop(offer.names[0], None) if offer.names else None
            if entry is None:
                entry = Entry(offer, ParkedCache(self.tier))
            elif (entry.offer.spec, entry.offer.pinned) != (offer.spec, offer.pinned):
                entry.failure = entry.card = entry.adapters = None
                entry.default_scales = {}
                self._dismiss(entry)
            entry.offer, entry.parked.capacity = offer, ram_bytes(offer.spec.cache_ram)
            self.entries.append(entry)
        self._by_name = {name: each for each in reversed(self.entries) for name in each.offer.other_names}
        self._by_name |= {name: each for each in self.entries for name in (*each.names, *each.adapter_names)}
        for name, entry in known.items():
            entry.is_removed, entry.offer = True, replace(entry.offer, pinned=False)
            entry.parked.close()
            self._residence.refuse_waiters(entry, partial(NotFoundError, f"{name} has been removed; see GET /models"))
            self._dismiss(entry)
            self.events.send(Event("model_remove", name))


async def _settled(entry: Entry) -> None:
    while entry.task:
        await asyncio.wait([entry.task])
