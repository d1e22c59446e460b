"""Gives each value of a program a place on the device, and reuses the places of values that are no longer read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from llmsrv_cupy.device import NULL, Gpu, Pointer
from llmsrv_cupy.weights import Form


@dataclass
class Value:
    width: int
    floats: Pointer = NULL  # NULL if it exists only in staged forms
    stride: int = 0
    staged: dict[Form, Pointer] = field(default_factory=dict)

    @property
    def view(self) -> tuple[Pointer, int]:
        return self.floats, self.stride


class Buffers:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._spare: dict[int, list[Pointer]] = defaultdict(list)
        self._held: dict[Pointer, tuple[int, set[str]]] = {}  # size, and the values that live there

    def take(self, size: int, holders: Sequence[str]) -> Pointer:
        address = self._spare[size].pop() if self._spare[size] else self._gpu.allocate(size)
        self._held[address] = size, set(holders)
        return address

    def share(self, holder: str, other: str) -> None:
        """Keeps what `holder` holds until `other` is released too."""
        for _, holders in self._held.values():
            if holder in holders:
                holders.add(other)

    def release(self, holder: str) -> None:
        for address, (size, holders) in list(self._held.items()):
            holders.discard(holder)
            if not holders:
                del self._held[address]
                self._spare[size].append(address)
