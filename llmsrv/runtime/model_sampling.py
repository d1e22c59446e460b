"""Applies the sampling settings in a model's files. Flags beat them, and they beat the built-in defaults."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np

from llmsrv.formats.files import quote
from llmsrv.models.sampling_keys import SUPPRESSED, SamplingKey
from llmsrv.sampling.checks import check_sampling, sampler_order
from llmsrv.sampling.settings import Sampling
from llmsrv.system.errors import RequestError

log = logging.getLogger(__name__)

_Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]


def model_sampling(keys: Sequence[SamplingKey], from_flags: Sampling, given: Collection[str]) -> Sampling:
    """Lays the flags' settings over the model's.

    `given` names the fields that a flag or a variable has set. A value that makes no sense is left out.
    """
    values, source = {}, ""
    for key in keys:
        if key.field == SUPPRESSED or key.field in given:
            continue
        try:
            value = _converted(key.field, key.value)
            check_sampling(replace(Sampling(), **{key.field: value}), 0)
        except (ValueError, RequestError) as error:
            _leave_out(key, str(error))
        else:
            values[key.field], source = value, key.path.name
    if values:
        shown = (f"{name} {';'.join(value) if name == 'samplers' else value}" for name, value in values.items())
        log.info("sampling %s, from %s", ", ".join(shown), source)
    return replace(from_flags, **values)


def suppressed_tokens(keys: Sequence[SamplingKey], vocabulary_size: int) -> frozenset[int]:
    key = next((each for each in keys if each.field == SUPPRESSED), None)
    if key is None:
        return frozenset()
    try:
        listed = msgspec.convert(key.value, list[int], strict=False)
    except ValueError:
        _leave_out(key, "it must be a list of token ids")
        return frozenset()
    tokens = frozenset(token for token in listed if 0 <= token < vocabulary_size)
    if len(tokens) == vocabulary_size:
        _leave_out(key, "it leaves no token to write")
        return frozenset()
    if unknown := sorted(set(listed) - tokens):
        log.warning("%s: %s has ids that are no tokens, which are left out: %s", key.path, key.key, quote(unknown))
    if tokens:
        log.info("suppress the tokens %s (%d in all), from %s", quote(sorted(tokens)), len(tokens), key.path.name)
    return tokens


def _converted(field: str, value: Any) -> Any:
    if field == "samplers":
        if not (order := sampler_order(msgspec.convert(value, str | list[str]))):
            raise ValueError("it names no sampler")
        return order
    if isinstance(getattr(Sampling(), field), int):
        return msgspec.convert(value, _Int32, strict=False)
    # GGUF holds 0.95 as 0.949999988. The shortest decimal with the same float32 is what its author wrote.
    with np.errstate(over="ignore"):
        return float(str(np.float32(msgspec.convert(value, float, strict=False))))


def _leave_out(key: SamplingKey, reason: str) -> None:
    log.warning("%s: %s is %s, and is left out (%s)", key.path, key.key, quote(key.value), reason)
