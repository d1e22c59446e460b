"""What a call format needs from its way of writing arguments."""

from abc import ABC, abstractmethod
from typing import Any

from llmsrv.chat.calls.lark import Lark
from llmsrv.chat.calls.reader import Emit, Reader, Reading
from llmsrv.chat.conversation import Schema


class Arguments(ABC):
    @property
    def texts(self) -> tuple[str, ...]:
        """Gives the fixed texts in which there may be control tokens."""
        return ()

    @abstractmethod
    def read(self, reader: Reader, schema: Schema, emit: Emit, closer: str) -> Reading[None]:
        """Reads one call's arguments, and emits them as compact JSON. `closer` is the word that follows them."""

    @abstractmethod
    def grammar(self, lark: Lark, schema: Schema) -> str:
        """Writes the grammar of one tool's arguments, in any order."""

    def may_misread(self, schema: Schema) -> bool:
        """Tells whether arguments that pass the schema's grammar can be read as a value that does not fit it."""
        return False

    def written(self, arguments: dict[str, Any]) -> str:
        """Writes arguments for a template that cannot. Only the notations of such templates have this."""
        raise NotImplementedError
