"""Describes a model that has never been loaded, from its files' headers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from llmsrv.engine.service.lanes import Lane
from llmsrv.engine.settings import EngineSettings
from llmsrv.kv.tenants import Tenant
from llmsrv.runtime.adapters import Adapters, preview_adapters
from llmsrv.runtime.card import ModelCard, card_of
from llmsrv.runtime.defaults import read_defaults
from llmsrv.runtime.entry import Entry
from llmsrv.runtime.locate import open_model
from llmsrv.runtime.spec import ModelSpec
from llmsrv.system.errors import ServerError, StartupError

T = TypeVar("T")

_READING = Lane("previews", 1)  # one at a time, since a card's builds a tokenizer


class _Previews(Generic[T]):
    """Keeps what was read of each model for as long as its flags stay the same."""

    def __init__(self, read: Callable[[ModelSpec], T]) -> None:
        self._read = read
        self._kept: WeakKeyDictionary[Entry, tuple[ModelSpec, T]] = WeakKeyDictionary()

    def known(self, entry: Entry) -> T | None:
        kept = self._kept.get(entry)
        return kept[1] if kept and kept[0] == entry.offer.spec else None

    async def get(self, entry: Entry, tenant: Tenant) -> T:
        return self.known(entry) or await _READING.run(tenant.name, lambda: self._read_once(entry))

    def _read_once(self, entry: Entry) -> T:
        if found := self.known(entry):  # another request's turn came first
            return found
        spec = entry.offer.spec
        try:
            found = self._read(spec)
        except StartupError as error:
            raise ServerError(f"cannot describe {entry.name}: {error}") from error
        self._kept[entry] = spec, found
        return found


def preview_card(spec: ModelSpec) -> ModelCard:
    """Gives the card that a load would, but for a context that memory may shorten. It downloads nothing, and blocks.

    It raises StartupError for a model that is missing or bad.
    """
    model = open_model(replace(spec, offline=True), lambda _: None)
    context = min(length for length in (model.context_length, spec.slot_ctx_size, spec.ctx_size) if length > 0)
    settings = EngineSettings(pages=0, context_length=context, slots=0)
    sees_images = bool(spec.mmproj or spec.mmproj_url)
    return card_of(spec, model, read_defaults(spec, model), settings, sees_images=sees_images, speculates=False)


_cards, _adapters = _Previews(preview_card), _Previews(preview_adapters)


def known_card(entry: Entry) -> ModelCard | None:
    """Gives the card of a model's last load or of its preview, and reads nothing."""
    return entry.card or _cards.known(entry)


async def described_card(entry: Entry, tenant: Tenant) -> ModelCard:
    """Gives a model's card without loading it, or raises ServerError."""
    return entry.card or await _cards.get(entry, tenant)


async def described_adapters(entry: Entry, tenant: Tenant) -> Adapters:
    """Gives a model's adapters and their default scales without loading it, or raises ServerError."""
    if not entry.offer.spec.adapters:
        return Adapters()
    adapters = entry.adapters or await _adapters.get(entry, tenant)
    adapters.defaults = entry.default_scales
    return adapters
