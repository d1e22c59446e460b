"""What a runner on other machines has beyond a local one: it can lose its pool at any time, and be away for a while."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, Protocol, runtime_checkable

WorkerState = Literal["absent", "starting", "loading", "ready", "spare"]


class WorkerLostError(Exception):
    """From any call that needs the workers. The next `poll` says that the pool is gone."""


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
    """Any thread may ask for `outage` and `workers`."""

    @property
    def outage(self) -> str | None:
        """Why it cannot come back until a worker does."""

    @property
    def keeps_numerics(self) -> bool:
        """False while layers lie on an unlike machine, so that its KV must not be mixed with stored KV."""

    def workers(self) -> list[WorkerStatus]: ...

    def poll(self) -> Presence:
        """Before each step. Until it has returned FRESH, calls go to the workers of before, and fail with them."""

    def on_change(self, wake: Callable[[], None]) -> None:
        """`wake` is called, on any thread, when `poll` may have news."""
