"""Describes a runner on other machines, which can lose its pool at any time, and be away for a while."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, Protocol, runtime_checkable

WorkerState = Literal["absent", "starting", "loading", "ready", "spare"]


class WorkerLostError(Exception):
    """A call needed a worker that is lost. The next `poll` says that the pool is gone."""


class Presence(Enum):
    READY = auto()
    FRESH = auto()  # ready, but every cell is undefined
    AWAY = auto()
    OVERDUE = auto()  # away for so long that no request should wait


@dataclass(frozen=True)
class WorkerStatus:
    name: str
    state: WorkerState
    problem: str | None  # why it is absent, or was last lost
    device: str | None
    layers: range
    weight_bytes: int
    memory_bytes: int  # that it offers
    received_bytes: int
    busy_seconds: float
    losses: int


@runtime_checkable
class Remote(Protocol):
    """A runner on workers has these too. Any thread may ask for `outage` and `workers`."""

    @property
    def outage(self) -> str | None:
        """Says why it cannot come back until a worker does, or is None."""

    @property
    def keeps_numerics(self) -> bool:
        """Is false while layers lie on an unlike machine, whose KV must not be mixed with stored KV."""

    def workers(self) -> list[WorkerStatus]: ...

    def poll(self) -> Presence:
        """Says whether the workers can take a step. The engine asks before each one.

        After a loss, calls go to the workers of before, and fail with them, until this has returned FRESH.
        """

    def on_change(self, wake: Callable[[], None]) -> None:
        """Has `wake` called, on any thread, whenever `poll` may have news."""
