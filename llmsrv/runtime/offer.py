"""Says which models a server offers and by which rules it keeps them loaded, in plain data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llmsrv.runtime.spec import ModelSpec

Source = Literal["flags", "preset", "models_dir", "cache"]


@dataclass(frozen=True)
class Offer:
    """A model that clients may ask for. In router mode, `spec.alias` has its names."""

    spec: ModelSpec
    source: Source = "flags"
    other_names: tuple[str, ...] = ()  # which lead to it too, and are not listed
    pinned: bool = False  # loaded at the start, and never unloaded
    load_on_startup: bool = False
    hidden: bool = False  # from lists

    @property
    def names(self) -> tuple[str, ...]:
        return self.spec.alias + self.other_names


@dataclass(frozen=True)
class Rules:
    is_router: bool = False  # or else there is one model, which every name leads to
    most_loaded: int = 0  # 0 is no limit
    most_bytes: int = 0  # of each memory; 0 is what is free
    autoload: bool = True
    cache_ram: int = -1  # in MiB, for all parked caches together; -1 is no limit
    slot_save_path: Path | None = None  # that the models share
