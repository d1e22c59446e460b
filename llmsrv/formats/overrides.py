"""Lays the values of --override-kv over a GGUF file's metadata."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import quote
from llmsrv.system.errors import StartupError

Value = int | float | bool | str

_TYPE_NAMES: dict[type, str] = {int: "int", float: "float", bool: "bool", str: "str"}


class Override(NamedTuple):
    key: str
    value: Value


class Overridden(Mapping[str, Any]):
    """A file's metadata with some values replaced. It notes which keys are asked for, so that none is set in vain."""

    def __init__(self, metadata: Fields, overrides: Iterable[Override]) -> None:
        self._overrides = dict(overrides)
        self._values = {**metadata.values, **self._overrides}
        self.asked_for: set[str] = set()
        for key, value in self._overrides.items():
            stored, given = _TYPE_NAMES.get(type(metadata.values.get(key))), _TYPE_NAMES[type(value)]
            if stored not in (None, given) and (stored, given) != ("float", "int"):
                raise StartupError(f"--override-kv: {quote(key)} has the type {stored}, not {given}; write {stored}:")

    @property
    def unread(self) -> tuple[str, ...]:
        return tuple(key for key in self._overrides if key not in self.asked_for)

    def __getitem__(self, key: str) -> Any:
        self.asked_for.add(key)
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
