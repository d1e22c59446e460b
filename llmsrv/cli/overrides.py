"""Reads the value of --override-kv. As in values.py, a reader raises ValueError with what is wrong."""

import csv
from collections.abc import Callable

from llmsrv.cli import values
from llmsrv.formats.overrides import Override, Value

_READERS: dict[str, Callable[[str], Value]] = {
    "int": values.count(-(2**63), 2**63 - 1),
    "float": values.between(float),
    "bool": values.truth,
    "str": str,
}
_FORM = "write KEY=TYPE:VALUE with the type int, float, bool or str, and put an item that has a comma in double quotes"


def from_list(text: str) -> tuple[Override, ...]:
    """Reads items between commas, which may be quoted as in CSV."""
    try:
        text.encode()
        items = next(csv.reader([text], strict=True, skipinitialspace=True))
    except (csv.Error, UnicodeError):
        raise ValueError(f"this has a stray quote, line break or byte; {_FORM}") from None
    return tuple(map(_override, items or [""]))


def _override(item: str) -> Override:
    key, _, typed = item.partition("=")
    kind, has_value, value = typed.partition(":")
    if not key or not has_value or kind not in _READERS:
        raise ValueError(f"{item!r} is not an override; {_FORM}")
    return Override(key, _READERS[kind](value))
