"""What a backend provides, and how installed ones are found."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import Protocol, runtime_checkable

from llmsrv.backend.batch import PAGE_TOKENS, Batch, StepResult
from llmsrv.backend.weight_memory import WeightMemory
from llmsrv.graph import CacheKind, Graph
from llmsrv.graph.kv_format import KvFormat
from llmsrv.graph.weights import Bytes, Ints, Weight
from llmsrv.system.errors import BackendError
from llmsrv.system.mapped_file import Stamp

ENTRY_POINT_GROUP = "llmsrv.backends"


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    total_bytes: int
    free_bytes: int
    shares_host_memory: bool = False  # what it takes is then lost to the CPU, as on Apple silicon


@dataclass(frozen=True)
class RunnerOptions:
    pages: int
    kv_format: KvFormat = field(default_factory=KvFormat)
    threads: int | None = None  # None lets the backend choose
    device: str | None = None  # the name of one of the backend's devices; None is the first
    window_pages: int | None = None  # None is as many as `pages`
    states: int = 1
    longest_image: int = 0  # in tokens, if images must be whole and may have more than 512
    weights: WeightMemory = field(default_factory=WeightMemory)
    weight_room: int | None = None  # for a backend that pages: the memory that its weights have, if they do not fit

    def cells(self, kind: CacheKind) -> int:
        windowed = self.pages if self.window_pages is None else self.window_pages
        return (self.pages * PAGE_TOKENS, windowed * PAGE_TOKENS, self.states)[kind]


class PendingStep(Protocol):
    def collect(self) -> StepResult:
        """Waits for the step. If it raises, every cell of the pool is undefined."""


@dataclass(slots=True)
class FinishedStep:
    """Serves as the pending step of a backend that computes inside `start`."""

    result: StepResult

    def collect(self) -> StepResult:
        return self.result


class Runner(Protocol):
    """Runs a segment of a graph over its KV pools. One thread uses it at a time, and calls take effect in order."""

    @property
    def description(self) -> str:
        """Says what runs where, for the start-up banner."""

    @property
    def numerics(self) -> str:
        """Gives a text that two runners of one graph share only if they compute the same bits."""

    @property
    def max_in_flight(self) -> int:
        """Says how many steps it can work on at once. The engine starts that many before it collects the oldest."""

    def start(self, batch: Batch) -> PendingStep: ...

    def export_kv(self, cells: Ints, kind: CacheKind = CacheKind.FULL) -> Bytes:
        """Gives [cells, cell_bytes] in the neutral layout.

        That has each cache in turn: all keys and then all values in GGUF's encoding, or a state's floats.
        """

    def import_kv(self, cells: Ints, data: Bytes, kind: CacheKind = CacheKind.FULL) -> None: ...

    def release_pages(self, first: int) -> None:
        """Tells it that full layers' pages from `first` on hold nothing, so their memory may go back to the system."""

    def close(self) -> None:
        """Gives back all its memory, threads and files. No other call may follow."""


@runtime_checkable
class Drawing(Protocol):
    """Marks a Runner of one device that heeds `Batch.draws` and `Batch.drawn_rows`, and whose `start` only queues.

    The engine then starts a step before it collects the last. It checks each draw, so one may be wrong by rounding.
    """

    @property
    def draws_tokens(self) -> bool: ...


class Backend(Protocol):
    """Compiles graphs for its devices. An entry point in `llmsrv.backends` names such a class, with no arguments.

    Every start-up imports and constructs each one, so both must be cheap, and must work without its library.
    """

    @property
    def priority(self) -> int | None:
        """Ranks the backends: the highest that has a device is the default, and None is used only when named."""

    @property
    def problem(self) -> str | None:
        """Says why it has no device, with the fix, or gives None if it has one."""

    @property
    def unused_hardware(self) -> bool:
        """Says whether the machine visibly has a GPU for it that cannot be used, which start-up then warns about."""

    def devices(self) -> list[Device]: ...

    def weight_bytes(self, graph: Graph) -> int:
        """Gives the device memory that the weights will take. Raises BackendError if it cannot run them."""

    def compile(self, graph: Graph, options: RunnerOptions) -> Runner: ...


@runtime_checkable
class Lossy(Protocol):
    """Says how a backend gives up accuracy, so that start-up reports it and conformance allows for it."""

    @property
    def half_precision(self) -> bool:
        """Says whether its activations are 16-bit floats."""

    def requantized(self, graph: Graph) -> dict[Weight, int]:
        """Gives the weights that it rounds for lack of an exact form, and the bytes that each then takes."""


@runtime_checkable
class ReadsRam(Protocol):
    """Says that a backend's devices can read weights that stay in RAM: those of ops that are marked `in_ram`."""

    def ram_bytes(self, graph: Graph) -> int:
        """Gives the RAM that they take, which cannot be paged out. `weight_bytes` leaves it out."""


@runtime_checkable
class Paging(Protocol):
    """Marks a backend that can run weights that are larger than its memory. It then heeds `weight_room`."""

    pages_weights: bool


@runtime_checkable
class CachesWeights(Protocol):
    """Marks a backend that keeps weights on disk in a form of its own."""

    def forget_weights(self, cache: Path, deleted: Collection[Stamp]) -> int:
        """Removes what it has kept of files that have been deleted, and gives the bytes that this freed."""


@runtime_checkable
class RoundsOperands(Protocol):
    """Says where a backend rounds a product's operands to 16-bit floats, although it sums and keeps float32."""

    def rounds_operands(self, graph: Graph, kv_format: KvFormat) -> bool: ...


@cache
def _entry_points() -> EntryPoints:
    """Looks once, since that reads a file of every installed package."""
    return entry_points(group=ENTRY_POINT_GROUP)


def backend_names() -> list[str]:
    return sorted(_entry_points().names)


def load_backend(name: str) -> Backend:
    found = _entry_points()
    if name not in found.names:
        raise BackendError(f"there is no backend named {name!r}; choose one of: {', '.join(sorted(found.names))}")
    try:
        backend: Backend = found[name].load()()
    except ImportError as error:
        raise BackendError(f"the {name} backend cannot be loaded ({error}); install llmsrv again") from error
    return backend


def installed_backends() -> dict[str, Backend]:
    """Loads every backend. One that fails is an error, so that a slower one never takes its place unnoticed."""
    return {name: load_backend(name) for name in backend_names()}


def default_backend(among: Iterable[Backend] | None = None) -> Backend:
    backends = installed_backends().values() if among is None else among
    ranked = sorted((each for each in backends if each.priority is not None), key=lambda each: -(each.priority or 0))
    for backend in ranked:
        if backend.devices():
            return backend
    raise BackendError("no backend has a device to run on; see --list-devices, and install llmsrv again")
