"""Slots are cheap handles on conversations. A slot holds keys, and its pages are whatever the index still has for them.

Each tenant has its own conversation under each slot's number, so none can read, replace or wait for another's.
"""

from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from llmsrv.kv.media import Media
from llmsrv.kv.tenants import PLAIN_ROOT, Root
from llmsrv.system.errors import RequestError

MOST_MEDIA_BYTES = 256 << 20  # of the image files that all slots together keep for a save


def packed(keys: Sequence[int] = ()) -> "array[int]":
    """Keeps keys in a tenth of a list's memory. Only those of media need 64 bits."""
    try:
        return array("I", keys)
    except OverflowError:
        return array("Q", keys)


def are_tokens(keys: "array[int]") -> bool:
    """Says whether packed keys are all tokens."""
    return keys.typecode == "I"


class Held(NamedTuple):
    """One conversation that a slot holds."""

    slot: int
    root: Root
    keys: "array[int]"


@dataclass(frozen=True, slots=True, eq=False)
class Contents:
    """What a request left in a slot."""

    root: Root = PLAIN_ROOT
    keys: "array[int]" = field(default_factory=packed)
    history: "array[int]" = field(default_factory=packed)  # `keys` with what context shifts dropped
    prompt_length: int = 0
    id: str | None = None  # the request's reply has it too, so that a save or an erase can ask for it
    pinned: bool = False  # the request named the slot, as a restore does
    media: tuple[Media, ...] = ()  # among `keys`, if slots can be saved and there is room

    def tokens(self) -> "array[int]":
        """Gives the keys, with token 0 as the placeholder in the rows of media."""
        tokens = self.keys[:]
        for each in self.media:
            tokens[each.start : each.stop] = array(tokens.typecode, [0]) * each.tile.tokens
        return tokens


@dataclass(slots=True, eq=False)
class Slot:
    number: int
    space: str = ""  # as in Tenant
    contents: Contents = field(default_factory=Contents)
    last_used: int = 0
    running: tuple[Root, Sequence[int]] | None = None  # the root and history of the request that is in it now
    erased: bool = False  # at some time since the server started

    def held(self) -> Iterator[Held]:
        contents = self.contents
        if contents.keys:
            yield Held(self.number, contents.root, contents.keys)
        if contents.history is not contents.keys and contents.history:
            yield Held(self.number, contents.root, contents.history)
        if self.running:
            yield Held(self.number, self.running[0], packed(self.running[1]))


class Slots:
    def __init__(self, size: int) -> None:
        self.size = size
        self.idle = size  # for all tenants together
        self.spaces: dict[str, list[Slot]] = {}
        self._clock = count(1)
        self._media_bytes: dict[Slot, int] = {}  # least recently filled first

    def of(self, space: str = "") -> list[Slot]:
        """Gives one tenant's slots, on any thread."""
        return self.spaces.get(space) or self.spaces.setdefault(space, [Slot(n, space) for n in range(self.size)])

    def choose(self, root: Root, prompt: list[int], awaited: Collection[Slot] = ()) -> Slot:
        """Picks the idle slot whose conversation a prompt continues, else an empty one, else the least recently used.

        Slots that a client has named go last, since it may mean to save them. So do those that work is waiting for.
        """
        keys = packed(prompt)

        def rank(slot: Slot) -> tuple[bool, bool, int, int]:
            contents = slot.contents
            length = contents.prompt_length
            continued = (
                0 < length <= len(keys)
                and contents.root == root
                and keys[length - 1] == contents.history[length - 1]
                and keys[:length] == contents.history[:length]
            )
            return slot in awaited, contents.pinned, -length if continued else 0, slot.last_used

        return min((slot for slot in self.of(root.tenant) if slot.running is None), key=rank)

    def occupy(self, slot: Slot, root: Root, history: Sequence[int]) -> None:
        slot.running = root, history
        self.idle -= 1

    def vacate(self, slot: Slot) -> None:
        slot.running = None
        self.idle += 1

    def fill(self, slot: Slot, contents: Contents) -> None:
        slot.contents = contents if contents.keys else Contents()
        slot.last_used = next(self._clock) if contents.keys else 0
        self._media_bytes.pop(slot, None)
        if size := sum(each.tile.file_bytes for each in slot.contents.media):
            self._media_bytes[slot] = size
            self._trim_media()

    def drop_media(self) -> None:
        for slot in self._media_bytes:
            slot.contents = replace(slot.contents, media=())
        self._media_bytes.clear()

    def take_over(self, earlier: "Slots") -> None:
        """Gives each slot what it held when the model was last loaded."""
        self._clock = earlier._clock
        for space, slots in earlier.spaces.items():
            for slot, old in zip(self.of(space), slots, strict=False):
                slot.contents, slot.last_used, slot.erased = old.contents, old.last_used, old.erased

    def _trim_media(self) -> None:
        """Takes the oldest tiles of the tenant that keeps most."""
        while sum(self._media_bytes.values()) > MOST_MEDIA_BYTES:
            totals: Counter[str] = Counter()
            for slot, size in self._media_bytes.items():
                totals[slot.space] += size
            ((space, _),) = totals.most_common(1)
            oldest = next(slot for slot in self._media_bytes if slot.space == space)
            oldest.contents = replace(oldest.contents, media=())
            del self._media_bytes[oldest]


def check_slot(number: int, count: int) -> None:
    if not 0 <= number < count:
        raise RequestError(f"there is no slot {number}; use 0 to {count - 1}, or raise -np")
