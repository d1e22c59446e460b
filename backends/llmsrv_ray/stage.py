"""What runs in a worker's actor: one range of layers with its KV pool, on this machine's backend."""

import gc
import json
import os
import pickle
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from llmsrv.graph import (
    Backend,
    BackendError,
    Batch,
    Bytes,
    CacheKind,
    Device,
    Floats,
    Ints,
    Runner,
    RunnerOptions,
    StepResult,
)
from llmsrv.graph.backend import default_backend, installed_backends, load_backend
from llmsrv.graph.bounds import Bounds
from llmsrv.graph.host import allow_many_files, release_freed_memory
from llmsrv_ray import conduit
from llmsrv_ray.identity import own_identity
from llmsrv_ray.store import Store
from llmsrv_ray.tensors import Parcel, Tensor, unpack_ops

USUAL_CACHE_MIB = 65536


@dataclass(frozen=True)
class StageOptions:
    """The flags of `llmsrv worker`."""

    backend: str | None = None
    device: str | None = None
    threads: int | None = None
    memory: int | None = None  # bytes that it may use at most
    model: str | None = None
    cache_path: str | None = None
    cache_size: int = USUAL_CACHE_MIB << 20


@dataclass(frozen=True)
class Offer:
    device: Device
    machine: str  # workers on one machine share its memory
    memory: int | None
    weight_bytes: dict[range, int]  # for each range that was asked about


def usual_cache_path() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmsrv"


def find_device(options: StageOptions) -> tuple[Backend, Device]:
    if options.backend:
        backends = [load_backend(options.backend)]
    elif options.device:
        backends = [each for each in installed_backends().values() if each.priority is not None]
    else:
        backends = [default_backend()]
    found = [(backend, device) for backend in backends for device in backend.devices()]
    for backend, device in found:
        if options.device is None or options.device.upper() == device.name.upper():
            return backend, device
    if not found:
        raise BackendError(f"--backend {options.backend} has no device: {backends[0].problem}")
    names = ", ".join(device.name for _, device in found)
    raise BackendError(f"there is no device named {options.device!r}; give --device one of: {names}")


class Stage:
    def __init__(self) -> None:
        allow_many_files()  # each cached tensor is mapped
        self._loaded: tuple[Runner, Bounds] | None = None
        self._patience = float("inf")
        threading.Thread(target=self._leave_when_forgotten, daemon=True).start()

    def ping(self, seconds: bytes) -> bytes:
        """The next one is due within this many seconds. The answer is JSON, which any version can read."""
        self._patience = float(seconds)
        return json.dumps(own_identity()).encode()

    def listen(self, host: str, key: bytes) -> int:
        """The port for calls. The process ends with their connection."""
        return conduit.listen(host, key, self.call, lambda: os._exit(0))

    def call(self, message: bytes) -> bytes:
        answer: tuple[str | None, object]
        try:
            method, arguments = pickle.loads(message)
            answer = None, getattr(self, method)(*arguments)
        except Exception as error:
            self._loaded = None  # its cells are undefined, and calls that are on their way must not read them
            answer = str(error) if isinstance(error, BackendError) else f"it failed with {error!r}", None
        return pickle.dumps(answer, pickle.HIGHEST_PROTOCOL)

    def offer(self, options: StageOptions, ops: bytes, ranges: Sequence[range]) -> Offer:
        self._backend, self._device = find_device(options)
        self._threads = options.threads
        cache = Path(options.cache_path) if options.cache_path else usual_cache_path()
        self._store = Store(Path(options.model) if options.model else None, cache, options.cache_size)
        graph = unpack_ops(ops)
        sizes = {each: self._backend.weight_bytes(graph.layer_range(each.start, each.stop)) for each in ranges}
        return Offer(self._device, socket.gethostname(), options.memory, sizes)

    def missing(self, tensors: list[Tensor]) -> list[Tensor]:
        return self._store.missing(tensors)

    def receive(self, tensor: Tensor, offset: int, data: bytes) -> None:
        self._store.receive(tensor, offset, data)

    def unload(self) -> None:
        self._loaded = None
        gc.collect()
        release_freed_memory()

    def load(self, parcel: Parcel, options: RunnerOptions) -> tuple[str, str]:
        """Its description and its numerics."""
        graph = unpack_ops(parcel.ops, lambda number: self._store.stored_rows(parcel.tensors[number]))
        options = replace(options, threads=self._threads, device=self._device.name)
        runner = self._backend.compile(graph, options)
        self._loaded = runner, Bounds(graph, options)
        release_freed_memory()
        return runner.description, runner.numerics

    def step(self, packed: bytes, hidden: Floats | None) -> tuple[StepResult, float]:
        """With the seconds that it took."""
        (runner, bounds), started = self._ready(), time.perf_counter()
        batch: Batch = pickle.loads(packed)
        batch.hidden = hidden
        bounds.check(batch)
        if hidden is not None and hidden.dtype != np.float32:
            raise ValueError("the hidden states are not float32")
        return runner.start(batch).collect(), time.perf_counter() - started

    def export_kv(self, cells: Ints, kind: CacheKind) -> Bytes:
        runner, bounds = self._ready()
        bounds.check_cells(cells, kind)
        return runner.export_kv(cells, kind)

    def import_kv(self, cells: Ints, data: Bytes, kind: CacheKind) -> None:
        runner, bounds = self._ready()
        bounds.check_cells(cells, kind, data)
        runner.import_kv(cells, data, kind)

    def release_pages(self, first: int) -> None:
        runner, bounds = self._ready()
        bounds.check_page_count(first)
        runner.release_pages(first)

    def _ready(self) -> tuple[Runner, Bounds]:
        if self._loaded is None:
            raise BackendError("it holds no layers")
        return self._loaded

    def _leave_when_forgotten(self) -> None:
        """Ray keeps an actor for as long as its owner lives, even one that is frozen or out of reach."""
        while self._patience > 0:
            time.sleep(1)
            self._patience -= 1
        os._exit(0)
