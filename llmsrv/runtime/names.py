"""Tells a mistyped name from an unrelated one, and lists names for messages."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

_MOST_NAMED = 100
_LEAST_LIKENESS = 0.75  # one wrong letter in four
_LONGEST_COMPARED = 100
_ENDING = re.compile(r"(\.(gguf|safetensors|bin))?/?(:latest)?$")


def is_near_miss(name: str, adapters: Sequence[str], models: Sequence[str]) -> bool:
    """Says whether a name is close to an adapter's, and closer to that than to a model's."""
    of_adapters, of_models = set(map(_plain, adapters)), set(map(_plain, models))
    closest = get_close_matches(_plain(name), of_adapters | of_models, 1, _LEAST_LIKENESS)
    return bool(closest) and closest[0] not in of_models


def listed(names: Sequence[str]) -> str:
    more = ", and others that GET /models lists" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _plain(name: str) -> str:
    """Leaves out the case, the folders, the ending and the marks between words."""
    stem = _ENDING.sub("", name[-_LONGEST_COMPARED:].casefold())
    return re.sub(r"[-_.\s]", "", stem.rpartition("/")[2])
