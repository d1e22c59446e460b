"""Slots: cheap handles on conversations. A slot holds tokens; its pages are whatever the index still has for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from llmsrv.kv.index import common_length


@dataclass(slots=True, eq=False)
class Slot:
    number: int
    tokens: list[int] = field(default_factory=list)
    history: list[int] = field(default_factory=list)  # `tokens` with what context shifts dropped
    prompt_length: int = 0
    last_used: int = 0
    running: Sequence[int] | None = None  # the history of the request that is in it now


class Slots:
    def __init__(self, size: int) -> None:
        self.all = [Slot(number) for number in range(size)]
        self.idle = size
        self._clock = count(1)

    def choose(self, prompt: list[int]) -> Slot:
        """The idle slot whose conversation this prompt continues, else an empty one, else the least recently used."""

        def rank(slot: Slot) -> tuple[int, int]:
            length = slot.prompt_length
            continued = (
                0 < length <= len(prompt)
                and prompt[length - 1] == slot.history[length - 1]
                and prompt[:length] == slot.history[:length]
            )
            return -length if continued else 0, slot.last_used

        return min((slot for slot in self.all if slot.running is None), key=rank)

    def occupy(self, slot: Slot, history: Sequence[int]) -> None:
        slot.running = history
        self.idle -= 1

    def vacate(self, slot: Slot) -> None:
        slot.running = None
        self.idle += 1

    def fill(self, slot: Slot, tokens: list[int], history: list[int], prompt_length: int) -> None:
        slot.tokens, slot.history, slot.prompt_length = tokens, history, min(prompt_length, len(history))
        slot.last_used = next(self._clock) if tokens else 0

    def held_length(self, tokens: list[int]) -> int:
        """How much of the start of these tokens some slot holds."""
        held = (each for slot in self.all for each in (slot.tokens, slot.history, slot.running) if each)
        return max((common_length(tokens, each) for each in held), default=0)
