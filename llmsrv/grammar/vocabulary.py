"""What grammars and the engine need to know of a tokenizer."""

from collections.abc import Sequence
from typing import Protocol


class Vocabulary(Protocol):
    @property
    def pieces(self) -> Sequence[bytes]: ...
    @property
    def control_ids(self) -> frozenset[int]: ...
    @property
    def end_ids(self) -> frozenset[int]: ...
