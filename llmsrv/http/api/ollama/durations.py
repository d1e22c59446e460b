"""Reads `keep_alive`, which is a number of seconds or a duration as Go writes it."""

import math
import re

from llmsrv.system.errors import RequestError

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = re.compile(f"({_NUMBER})({'|'.join(_SECONDS)})")
_DURATION = re.compile(f"[-+]?(?:(?:{_TERM.pattern})+|{_NUMBER})")
_LONGEST_SECONDS = 10 * 365 * 86400  # anything longer is for ever


def keep_alive_seconds(given: float | str | None) -> float | None:
    """Gives None if the server is to choose, and infinity for ever, which any negative time stands for."""
    if given is None or given == "":
        return None
    seconds = _parsed(given) if isinstance(given, str) else given
    return seconds if 0 <= seconds <= _LONGEST_SECONDS else math.inf


def _parsed(text: str) -> float:
    if not _DURATION.fullmatch(text):
        raise RequestError('`keep_alive` is no duration; send seconds, or a text such as "10m" or "1h30m"')
    if not (terms := _TERM.findall(text)):
        return float(text)
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in terms)
    return -seconds if text.startswith("-") else seconds
