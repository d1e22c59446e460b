"""Checks that sampling settings make sense."""

import math
from collections.abc import Sequence

from llmsrv.sampling.settings import ALL_SAMPLERS, DEFAULT_SAMPLERS, Sampling
from llmsrv.system.errors import RequestError

MOST_BREAKERS = 64
LONGEST_BREAKER = 40

_LETTERS = dict(zip("edskypmxtia", ALL_SAMPLERS, strict=True))
_ALIASES = {
    "nucleus": "top_p",
    "temp": "temperature",
    "typ": "typ_p",
    "typical": "typ_p",
    "typical_p": "typ_p",
} | {spelling: name for name in ALL_SAMPLERS for spelling in (name, name.replace("_", ""))}
_IDLE = ("tfs_z",)  # llama-server has dropped it, but it is in clients' default lists

_ANY = (-math.inf, math.inf)
_RANGES: dict[str, tuple[float, float]] = {
    "temperature": _ANY,
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (0, math.inf),
    "presence_penalty": _ANY,
    "frequency_penalty": _ANY,
    "typical_p": (0, math.inf),
    "top_n_sigma": _ANY,
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 1),
    "dynatemp_range": _ANY,
    "dynatemp_exponent": (0, math.inf),
    "mirostat_tau": (0, math.inf),
    "mirostat_eta": (0, math.inf),
    "adaptive_target": (-math.inf, 1),
    "adaptive_decay": (0, 0.99),
    "dry_multiplier": (0, math.inf),
    "dry_base": _ANY,
}
_LEAST_COUNTS = {"repeat_last_n": -1, "min_keep": 0, "dry_allowed_length": 0, "dry_penalty_last_n": -1}


def sampler_order(names: str | Sequence[str]) -> tuple[str, ...]:
    """Reads a list of names, or a string: names between semicolons, or one letter for each sampler."""
    if isinstance(names, str):
        in_letters = all(letter in _LETTERS for letter in names) and names not in _ALIASES
        names = [_LETTERS[letter] for letter in names] if in_letters else [n for n in names.split(";") if n.strip()]
    spelled = [name.strip().lower().replace("-", "_") for name in names]
    order = tuple(_ALIASES.get(name, name) for name in spelled if name not in _IDLE)
    _check_order(order)
    return order


def check_sampling(sampling: Sampling, vocabulary_size: int) -> None:
    for name, (least, most) in _RANGES.items():
        value = getattr(sampling, name)
        if not _is_finite(value):
            raise RequestError(f"`{name}` must be a finite number")
        if not least <= value <= most:
            bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            raise RequestError(f"`{name}` must be {f'{most} or less' if least == -math.inf else bounds}")
    for name, least in _LEAST_COUNTS.items():
        if getattr(sampling, name) < least:
            raise RequestError(f"`{name}` must be {least} or more")
    if sampling.repeat_penalty == 0:
        raise RequestError("`repeat_penalty` must be above 0; 1 turns it off")
    if sampling.mirostat not in (0, 1, 2):
        raise RequestError("`mirostat` must be 0, 1 or 2")
    breakers = sampling.dry_sequence_breakers
    if len(breakers) > MOST_BREAKERS or any(len(breaker) > LONGEST_BREAKER for breaker in breakers):
        raise RequestError(
            f"`dry_sequence_breakers` takes at most {MOST_BREAKERS} strings of at most {LONGEST_BREAKER} characters"
        )
    _check_order(sampling.samplers)
    for token, bias in sampling.logit_bias:
        if not 0 <= token < vocabulary_size:
            raise RequestError(f"`logit_bias` takes token ids from 0 to {vocabulary_size - 1}")
        if bias != -math.inf and not _is_finite(bias):
            raise RequestError(f"`logit_bias` for token {token} must be a finite number, or false to ban it")


def check_target_is_used(sampling: Sampling) -> None:
    if sampling.adaptive_target >= 0 and "adaptive_p" not in sampling.samplers:
        raise RequestError("`adaptive_target` does nothing unless `samplers` lists adaptive_p; add it there")


def _check_order(order: Sequence[str]) -> None:
    if len(order) > 2 * len(DEFAULT_SAMPLERS):
        raise RequestError(f"`samplers` takes at most {2 * len(DEFAULT_SAMPLERS)} names")
    for name in order:
        if name not in ALL_SAMPLERS:
            raise RequestError(f"`samplers` has the unknown name {name[:40]!r}; use {', '.join(ALL_SAMPLERS)}")


def _is_finite(value: float) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:
        return False
