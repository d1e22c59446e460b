"""Works out which models a server offers, from its flags, its folder, its preset file and the download cache."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from llmsrv.cli.model_flags import gathered, merged, spec_of
from llmsrv.cli.preset_file import FOR_ALL, Section, read_presets
from llmsrv.cli.settings import Given, RouterSettings, Settings
from llmsrv.formats.hub.file_choice import is_gguf
from llmsrv.formats.hub.repositories import is_well_named
from llmsrv.runtime.adapters import with_names
from llmsrv.runtime.card import as_text
from llmsrv.runtime.offer import Offer, Rules, Source
from llmsrv.runtime.sources import in_cache, in_folder
from llmsrv.runtime.spec import ModelSpec
from llmsrv.system.errors import StartupError

log = logging.getLogger(__name__)

_NO_SECTION = Section("")


class _Model(NamedTuple):
    source: Source
    own: Given


class FlagCatalog:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._router = settings.router
        self._flags = settings.model_flags
        self._sections: dict[str, Section] = {}
        self._is_first_read = True
        if settings.is_router and not self._flags.named and (settings.model.alias or settings.model.hf_file):
            raise StartupError("--alias and --hf-file are for one model; give each after its -m or -hf")
        if not settings.is_router and self._router != RouterSettings():
            log.info("the --models flags have no effect, since there is one model")
        self._read_presets()

    def rules(self) -> Rules:
        router = self._router
        if not self._settings.is_router:
            return Rules(cache_ram=self._settings.model.cache_ram)
        shared, most_bytes = self._spec({}, _NO_SECTION), router.models_memory << 20
        return Rules(
            True, router.models_max, most_bytes, router.models_autoload, shared.cache_ram, shared.slot_save_path
        )

    def spec_for(self, repo: str) -> ModelSpec:
        return self._spec({"hf_repo": repo}, _NO_SECTION)

    def offers(self) -> list[Offer]:
        if not self._settings.is_router:
            return [self._only_offer()]
        if not self._is_first_read:
            self._read_presets()
        offers = [self._offer(name, model) for name, model in self._models().items()]
        _check_names(offers)
        offers = list(_with_named_adapters(offers))
        if self._is_first_read:
            self._check_pins(offers)
        self._warn_of_missing_files(offers)
        self._is_first_read = False
        return [replace(each, hidden=self._is_duplicate(each, offers)) for each in offers]

    def _read_presets(self) -> None:
        self._sections = read_presets(self._router.models_preset) if self._router.models_preset else {}

    def _only_offer(self) -> Offer:
        spec = self._settings.model
        if spec.sleep_idle_seconds > 0 and spec.cluster.workers:
            log.warning("ignoring --sleep-idle-seconds, since a cluster's model stays loaded")
        return Offer(spec, pinned=spec.sleep_idle_seconds <= 0 or bool(spec.cluster.workers))

    def _models(self) -> dict[str, _Model]:
        """Names the models. Of two with one name, the command line's beats the folder's, and that the cache's."""
        models: dict[str, _Model] = {}
        for own in self._flags.named:
            if (name := _name_of(own)) in models:
                raise StartupError(f"two models are named {name!r}; give each a name with -a, after its -m or -hf")
            models[name] = _Model("flags", own)
        for name, model in self._found():
            models.setdefault(name, model)
        for name, section in self._sections.items():
            own = gathered(section.uses)
            if name == FOR_ALL or (name in models and models[name].source == "flags"):
                continue
            if "path" in own or "hf_repo" in own:
                models[name] = _Model("preset", {})
            elif name in models:
                models[name] = models[name]._replace(source="preset")
            elif is_well_named(name):
                models[name] = _Model("preset", {"hf_repo": name})
            else:
                raise StartupError(
                    f"{section.place}: no model is named {name!r}; correct the name, or add model = PATH or hf = REPO"
                )
        return models

    def _found(self) -> Iterator[tuple[str, _Model]]:
        for name, own in in_folder(self._router.models_dir) if self._router.models_dir else ():
            yield name, _Model("models_dir", own)
        for name, own in in_cache() if self._router.has_sources else ():
            # Its projector may be yet to fetch.
            yield name, _Model("cache", own if self._router.models_download else own | {"offline": True})

    def _spec(self, own: Given, section: Section, named: Given | None = None) -> ModelSpec:
        for_all = gathered(self._sections.get(FOR_ALL, _NO_SECTION).uses)
        return spec_of(self._flags.of_variables, for_all, own, gathered(section.uses), self._flags.shared, named or {})

    def _offer(self, name: str, model: _Model) -> Offer:
        section, is_named = self._sections.get(name, _NO_SECTION), model.source == "flags"
        try:
            spec = self._spec({}, section, model.own) if is_named else self._spec(model.own, section)
        except StartupError as error:
            raise StartupError(f"{section.place or name}: {error}") from error
        if spec.cluster.workers:
            raise StartupError("--rpc serves one model; leave it out, or give one -m or -hf and no other models")
        disk_path = spec.cache_disk_path and spec.cache_disk_path / _folder_name(name)
        spec = replace(spec, alias=tuple(dict.fromkeys((name, *spec.alias))), cache_disk_path=disk_path)
        other_names = (name[: -len(".gguf")],) if is_named and is_gguf(name) else ()
        offer = Offer(spec, model.source, other_names)
        pinned = self._switch(name, "pin") or not set(offer.names).isdisjoint(self._router.models_pin)
        return replace(offer, pinned=pinned, load_on_startup=self._switch(name, "load-on-startup", is_named))

    def _switch(self, name: str, key: str, usual: bool = False) -> bool:
        switches = merged(*(self._sections.get(each, _NO_SECTION).switches for each in (FOR_ALL, name)))
        return bool(switches.get(key, usual))

    def _is_duplicate(self, cached: Offer, offers: list[Offer]) -> bool:
        return cached.source == "cache" and any(
            each.source == "preset"
            and (each.spec.hf_repo or "").lower() in (cached.names[0].lower(), (cached.spec.hf_repo or "").lower())
            and each.spec.hf_file in (None, cached.spec.hf_file)
            and self._switch(each.names[0], "dedup-cache-models")
            for each in offers
        )

    def _warn_of_missing_files(self, offers: list[Offer]) -> None:
        for_all = self._sections.get(FOR_ALL, _NO_SECTION)
        for offer in offers:
            places = for_all.paths | self._sections.get(offer.names[0], _NO_SECTION).paths
            for path in _needed_files(offer.spec):
                if path in places and not os.access(path, os.F_OK):
                    message = "%s: there is no such file as %s, so %s cannot load; check the path"
                    log.warning(message, places[path], path, offer.names[0])

    def _check_pins(self, offers: list[Offer]) -> None:
        if unknown := set(self._router.models_pin).difference(*(each.names for each in offers)):
            names = ", ".join(each.names[0] for each in offers)
            raise StartupError(f"--models-pin: no model is named {min(unknown)!r}; give some of: {names}")
        if 0 < self._router.models_max < (count := sum(1 for each in offers if each.pinned)):
            raise StartupError(f"{count} models are pinned, which is more than --models-max; raise it, or pin fewer")


def _needed_files(spec: ModelSpec) -> list[Path]:
    """Lists the files that a load reads and would not download."""
    projector, draft = None if spec.mmproj_url else spec.mmproj, None if spec.draft_hf_repo else spec.draft_model
    return [path for path in (spec.path, projector, draft, *(each.path for each in spec.adapters)) if path]


def _name_of(own: Given) -> str:
    name: str = next(iter(own.get("alias", ())), None) or own.get("hf_repo") or Path(own["path"]).absolute().name
    return as_text(name)


def _check_names(offers: list[Offer]) -> None:
    owners: dict[str, str] = {}
    for offer in offers:
        for name in offer.spec.alias:
            if owners.setdefault(name, offer.names[0]) != offer.names[0]:
                raise StartupError(f"{name!r} names both {owners[name]} and {offer.names[0]}; change one's alias")


def _with_named_adapters(offers: list[Offer]) -> Iterator[Offer]:
    taken = {name for offer in offers for name in offer.names}
    for offer in offers:
        adapters = with_names(offer.spec.adapters, taken)
        taken.update(each.name for each in adapters)
        yield replace(offer, spec=replace(offer.spec, adapters=adapters))


def _folder_name(name: str) -> str:
    """Names a model's own folder in the disk tier."""
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '-', name)[:80]}-{digest}"
