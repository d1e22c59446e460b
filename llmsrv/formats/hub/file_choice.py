"""Chooses which of a repository's files make up the model that was asked for."""

import re
from collections.abc import Collection

from llmsrv.formats.safetensors_file import INDEX_FILE, SINGLE_FILE
from llmsrv.formats.shards import shard_names
from llmsrv.system.errors import StartupError

DEFAULT_QUANT = "Q4_K_M"

# Near the default in size first.
_FALLBACK_QUANTS = ("Q4_K_S", "Q4_K", "Q5_K_M", "Q5_K_S", "Q4_0", "Q5_0", "Q6_K", "Q8_0", "F16", "BF16", "F32")
_QUANT = re.compile(r"(?<![a-z0-9])(?:[it]?q\d\w*|bf16|fp?16|fp?32|mxfp4\w*)(?=[-./])", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|(?:^|/)imatrix[^/]*$|[-._]imatrix\.gguf$", re.IGNORECASE)
_REQUIRED_FILES = ("config.json", "tokenizer.json")
_OPTIONAL_FILES = (
    "generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
    "chat_template.json", "modules.json", "1_Pooling/config.json",
    "2_Dense/config.json", "2_Dense/model.safetensors", "3_Dense/config.json", "3_Dense/model.safetensors",
)  # fmt: skip
_MOST_LISTED = 30


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def choose_files(repo: str, listing: Collection[str], quant: str, file: str | None) -> list[str]:
    """Lists the files to fetch, beginning with the first shard of the weights."""
    # Among equals the shortest name is the plain build.
    models = sorted((n for n in listing if is_gguf(n) and not _NOT_A_MODEL.search(n)), key=lambda n: (len(n), n))
    if file:
        if file not in listing or not (is_gguf(file) or file.endswith(".safetensors")):
            raise StartupError(f"{repo} has no model file named {file!r}; {_offer(sorted(models))}")
        weights = file
    elif quant:
        if not (found := _with_quant(models, quant)):
            raise StartupError(f"{repo} has no {quant} file; {_offer(sorted(set(map(_quant_of, models))))}")
        weights = found[0]
    elif models:
        weights = next((n for q in (DEFAULT_QUANT, *_FALLBACK_QUANTS) for n in _with_quant(models, q)), models[0])
    else:
        weights = _safetensors_in(repo, listing)

    names = shard_names(weights)
    if not is_gguf(weights):
        index = [INDEX_FILE] if len(names) > 1 and INDEX_FILE in listing else []
        names += [*index, *_REQUIRED_FILES, *(name for name in _OPTIONAL_FILES if name in listing)]
    if missing := [name for name in names if name not in listing]:
        raise StartupError(f"{repo} lacks {missing[0]!r}, which the model needs; choose another quant or repository")
    return names


def _with_quant(models: list[str], quant: str) -> list[str]:
    """Keeps the files that have exactly this quant: F16 does not match BF16, nor does Q4_K match Q4_K_M."""
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}[-./]", re.IGNORECASE)
    return [name for name in models if pattern.search(name)]


def _quant_of(name: str) -> str:
    found = _QUANT.findall(name)
    return str(found[-1]).upper() if found else name


def _safetensors_in(repo: str, listing: Collection[str]) -> str:
    found = [name for name in listing if name.endswith(".safetensors") and "/" not in name]
    if not found:
        raise StartupError(f"{repo} has no GGUF or safetensors files; choose a repository that has")
    # Mistral's repositories also hold consolidated.safetensors, whose tensors have other names.
    return min(found, key=lambda name: (name != SINGLE_FILE, not name.startswith("model-"), name))


def _offer(choices: list[str]) -> str:
    if not choices:
        return "it has no GGUF files, so give its name alone to use its safetensors"
    return f"choose one of: {', '.join(choices[:_MOST_LISTED])}{', ...' if len(choices) > _MOST_LISTED else ''}"
