"""Defines the calls that the front makes to a worker's actor, each with the type of its answer."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar, get_args

import msgspec

from llmsrv.backend import BackendError, Batch, Device, RunnerOptions, StepResult
from llmsrv.cluster.codec import unpack
from llmsrv.cluster.tensors import Parcel, Tensor
from llmsrv.graph import Bytes, CacheKind, Ints

USUAL_CACHE_MIB = 65536

T = TypeVar("T")


@dataclass(frozen=True)
class StageOptions:
    """Holds the flags of `llmsrv worker`."""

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


class Call(msgspec.Struct, Generic[T], tag=True, array_like=True):
    """A call is answered with a pair: why it was refused or None, and a T."""


class GetOffer(Call[Offer]):
    options: StageOptions
    ops: bytes
    ranges: list[range]


class FindMissing(Call[list[Tensor]]):
    tensors: list[Tensor]


class Receive(Call[None]):
    tensor: Tensor
    offset: int
    data: Bytes


class Unload(Call[None]):
    pass


class Load(Call[tuple[str, str]]):
    """The answer is the runner's description and its numerics."""

    parcel: Parcel
    options: RunnerOptions


class Step(Call[tuple[StepResult, float]]):
    """The answer has the seconds that the step took too."""

    batch: Batch


class ExportKv(Call[Bytes]):
    cells: Ints
    kind: CacheKind


class ImportKv(Call[None]):
    cells: Ints
    data: Bytes
    kind: CacheKind


class ReleasePages(Call[None]):
    first: int


AnyCall = GetOffer | FindMissing | Receive | Unload | Load | Step | ExportKv | ImportKv | ReleasePages


def read_answer(kind: type[Call[T]], message: bytes | Bytes) -> T:
    """Gives the answer to a call of this kind. Raises BackendError if it was refused, or MessageError."""
    value: T
    refusal, value = unpack(message, _answer_type(kind))
    if refusal is not None:
        raise BackendError(refusal)
    return value


@cache
def _answer_type(kind: Any) -> Any:
    (value,) = get_args(kind.__orig_bases__[0])
    return tuple[str | None, value | None]  # type: ignore[valid-type]
