"""Finds the sampling settings that a model's files recommend. Their values are checked where they are applied."""

from pathlib import Path
from typing import Any, NamedTuple

from llmsrv.formats.fields import Fields

SUPPRESSED = "suppress_tokens"

# By a request's field: the key in GGUF, then those that llama.cpp's converter takes from generation_config.json.
_KEYS = {
    "samplers": ("general.sampling.sequence", "sequence"),
    "temperature": ("general.sampling.temp", "temperature"),
    "top_k": ("general.sampling.top_k", "top_k"),
    "top_p": ("general.sampling.top_p", "top_p"),
    "min_p": ("general.sampling.min_p", "min_p"),
    "xtc_probability": ("general.sampling.xtc_probability", "xtc_probability"),
    "xtc_threshold": ("general.sampling.xtc_threshold", "xtc_threshold"),
    "repeat_last_n": ("general.sampling.penalty_last_n", "penalty_last_n"),
    "repeat_penalty": ("general.sampling.penalty_repeat", "penalty_repeat", "repetition_penalty"),
    "mirostat": ("general.sampling.mirostat", "mirostat"),
    "mirostat_tau": ("general.sampling.mirostat_tau", "mirostat_tau"),
    "mirostat_eta": ("general.sampling.mirostat_eta", "mirostat_eta"),
    SUPPRESSED: ("tokenizer.ggml.suppress_tokens", "suppress_tokens"),
}


class SamplingKey(NamedTuple):
    field: str  # of a request, or SUPPRESSED
    path: Path
    key: str
    value: Any


def sampling_from_gguf(metadata: Fields) -> tuple[SamplingKey, ...]:
    return _found(metadata, {field: keys[:1] for field, keys in _KEYS.items()})


def sampling_from_folder(folder: Path) -> tuple[SamplingKey, ...]:
    settings = Fields.from_json(folder / "generation_config.json", optional=True)
    return _found(settings, {field: keys[1:] for field, keys in _KEYS.items()})


def _found(file: Fields, wanted: dict[str, tuple[str, ...]]) -> tuple[SamplingKey, ...]:
    first = {field: next((key for key in keys if key in file), None) for field, keys in wanted.items()}
    return tuple(SamplingKey(field, file.path, key, file.values[key]) for field, key in first.items() if key)
