"""A model's LoRA adapters as requests see them: their ids, their names, and the scales that apply unless told."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llmsrv.graph import Graph
from llmsrv.kv.adapters import Applied
from llmsrv.kv.tenants import Tenant
from llmsrv.models import Model
from llmsrv.models.adapters.files import CONFIG_FILE, TENSOR_FILE, read_adapter
from llmsrv.models.adapters.fit import with_adapters
from llmsrv.models.load import folder_name
from llmsrv.runtime.spec import AdapterSpec, ModelSpec
from llmsrv.system.errors import RequestError

DefaultScales = dict[str, Mapping[int, float]]  # by a tenant's space, once it has set some, and then by id


class Adapter(NamedTuple):
    name: str  # for a request's `model`
    path: str
    digest: bytes
    scale: float  # from its flag
    task_name: str = ""
    prompt_prefix: str = ""


class Adapters:
    """Chooses each request's adapters. Tenants that are kept apart each have default scales of their own."""

    def __init__(self, loaded: Sequence[Adapter] = (), *, apply: bool = True) -> None:
        self.loaded = loaded  # by id
        self.defaults: DefaultScales = {}
        self._from_flags = {number: each.scale for number, each in enumerate(loaded) if apply}

    def scales(self, tenant: Tenant) -> Mapping[int, float]:
        """Gives the default scales by id. One that is missing is 0."""
        return self.defaults.get(tenant.space, self._from_flags)

    def set_scales(self, tenant: Tenant, scales: Mapping[int, float]) -> None:
        self._check(scales)
        self.defaults[tenant.space] = scales

    def choose(self, tenant: Tenant, name: str | None, listed: Mapping[int, float]) -> tuple[Applied, ...]:
        """Gives the adapter of this name, if any has it, and those listed. With neither, it gives the defaults."""
        self._check(listed)
        numbers = {each.name: number for number, each in enumerate(self.loaded)}
        # Ollama's clients add the tag.
        found = numbers.get(name, numbers.get(name.removesuffix(":latest"))) if name else None
        named = {} if found is None else {found: self.loaded[found].scale or 1.0}
        scales = {**named, **listed} or self.scales(tenant)
        # Rounded as backends and files have them, so that equal KV has equal roots.
        applied = (Applied(self.loaded[at].digest, at, float(np.float32(scale))) for at, scale in scales.items())
        return tuple(sorted(each for each in applied if each.scale))

    def _check(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if not self.loaded:
                raise RequestError("`lora` names an adapter, and none is loaded; start the server with --lora")
            if not 0 <= number < len(self.loaded):
                raise RequestError(f"no adapter has the id {number}; GET /lora-adapters lists them")


def open_adapters(spec: ModelSpec, model: Model) -> tuple[Graph, Adapters]:
    """Gives the graph to run. The model's own graph remains its identity, since it computes the same without them."""
    if not spec.adapters:
        return model.graph, Adapters()
    files = [read_adapter(each.path) for each in spec.adapters]
    adapted, named = with_adapters(model, files), with_names(spec.adapters, spec.alias or (model.name,))
    loaded = [
        Adapter(given.name, _as_text(given.path), digest, given.scale, file.task_name, file.prompt_prefix)
        for given, digest, file in zip(named, adapted.digests, files, strict=True)
    ]
    return adapted.graph, Adapters(loaded, apply=spec.adapters_apply)


def preview_adapters(spec: ModelSpec) -> Adapters:
    """Describes the adapters of a router's model from their files alone. With no digests, they serve no request."""
    files = [read_adapter(each.path) for each in spec.adapters]
    described = [
        Adapter(given.name, _as_text(given.path), b"", given.scale, file.task_name, file.prompt_prefix)
        for given, file in zip(spec.adapters, files, strict=True)
    ]
    return Adapters(described, apply=spec.adapters_apply)


def with_names(adapters: Iterable[AdapterSpec], taken: Iterable[str]) -> tuple[AdapterSpec, ...]:
    """Names each adapter by its folder, or its file without ".gguf". To a name that is taken, it adds the id."""
    named, used = [], set(taken)
    for number, (path, scale, given_name) in enumerate(adapters):
        place = path.parent if path.name in (CONFIG_FILE, TENSOR_FILE) else path
        name = given_name or _as_text(folder_name(place).removesuffix(".gguf"))
        while name in used:
            name += f"-{number}"
        used.add(name)
        named.append(AdapterSpec(path, scale, name))
    return tuple(named)


def _as_text(name: str | Path) -> str:
    return os.fsencode(name).decode(errors="replace")
