"""Gives typed access to the settings in a file, be they GGUF metadata or a JSON object."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from llmsrv.formats.files import BadFileError, quote, read_text

T = TypeVar("T")

CORRECT_IT = "correct it, or download the model again"

_MAX_COUNT = 2**31 - 1


@dataclass(frozen=True)
class Fields:
    """The settings of one file. A null counts as absent, and a field is required unless it is given a default."""

    path: Path
    values: Mapping[str, Any]

    @classmethod
    def from_json(cls, path: Path, *, optional: bool = False) -> "Fields":
        if optional and not path.exists() and not path.is_symlink():
            return cls(path, {})
        try:
            values = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise BadFileError(path, f"this is not valid JSON ({error})", CORRECT_IT) from error
        if not isinstance(values, dict):
            raise BadFileError(path, "it does not hold a JSON object", CORRECT_IT)
        return cls(path, values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        if key not in self:
            if default is None:
                raise BadFileError(self.path, f"{key} is missing", CORRECT_IT)
            return default
        try:
            return msgspec.convert(self.values[key], kind)
        except (ValueError, OverflowError) as error:
            raise BadFileError(self.path, f"{key} has the wrong type ({error})", CORRECT_IT) from error

    def optional(self, key: str, kind: type[T]) -> T | None:
        return self.get(key, kind) if key in self else None

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, int, default)
        if not 0 < value <= _MAX_COUNT:
            raise self.wrong(key, f"between 1 and {_MAX_COUNT}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        if not 0 < value < math.inf:
            raise self.wrong(key, "a positive number")
        return value

    def section(self, key: str) -> "Fields":
        return Fields(self.path, self.get(key, dict[str, Any], {}))

    def wrong(self, key: str, expected: str) -> BadFileError:
        return BadFileError(self.path, f"{key} is {quote(self.values.get(key))}, but must be {expected}", CORRECT_IT)
