"""Reads a LoRA adapter from a GGUF file or from the folder that PEFT saves."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, quote, unreadable
from llmsrv.formats.gguf_file import read_gguf
from llmsrv.formats.safetensors_file import read_safetensors
from llmsrv.graph import FLOAT_TYPES, Weight

MERGE_IT = "merge the adapter into its model, and serve that"
CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"

_IN_GGUF = re.compile(r"(.+)\.weight\.lora_([ab])")
_IN_PEFT = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Each of these makes PEFT compute more than two products, or change the model itself.
_VARIANTS = {
    "use_dora": "DoRA",
    "modules_to_save": "replacing whole modules",
    "trainable_token_indices": "training single tokens",
    "lora_bias": "a bias of the adapter's own",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeating layers",
    "target_parameters": "adapting experts",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, change the model's weights


class Pair(NamedTuple):
    a: Weight  # [rank, inputs]
    b: Weight  # [outputs, rank]
    factor: float


@dataclass(frozen=True)
class AdapterFile:
    path: Path
    architecture: str | None  # only a GGUF file has one
    pairs: dict[str, Pair]  # by the name of the matrix that each adapts, without ".weight"
    task_name: str = ""
    prompt_prefix: str = ""

    @property
    def is_gguf(self) -> bool:
        return self.architecture is not None


def read_adapter(path: Path) -> AdapterFile:
    """Maps a GGUF file, or a folder that is given by its own path or by one of its two files."""
    try:
        if path.is_dir():
            return _from_folder(path)
        if path.name in (CONFIG_FILE, TENSOR_FILE) and path.exists():
            return _from_folder(path.parent)
        return _from_gguf(path)
    except OSError as error:
        raise unreadable(Path(error.filename or path), error) from error


def _from_gguf(path: Path) -> AdapterFile:
    metadata, tensors = read_gguf(path)
    if metadata.values.get("general.type") != "adapter":
        raise BadFileError(path, "this is not an adapter", "give a model with -m, and an adapter with --lora")
    if (kind := metadata.get("adapter.type", str)) != "lora":
        raise BadFileError(path, f"an adapter of the type {quote(kind)} is not supported", MERGE_IT)
    if "adapter.alora.invocation_tokens" in metadata:
        raise BadFileError(path, "activated LoRA (adapter.alora.invocation_tokens) is not supported", "use another")
    alpha = metadata.get("adapter.lora.alpha", float, 0.0)
    pairs = {
        name: Pair(a, b, alpha / a.rows if alpha else 1.0) for name, (a, b) in _paired(path, tensors, _IN_GGUF).items()
    }
    described = (metadata.get(f"adapter.lora.{key}", str, "") for key in ("task_name", "prompt_prefix"))
    return AdapterFile(path, metadata.get("general.architecture", str), pairs, *described)


def _from_folder(folder: Path) -> AdapterFile:
    for name in (CONFIG_FILE, TENSOR_FILE):
        if not (folder / name).exists():
            hint = "give a .gguf adapter, or a folder that PEFT saved with safetensors"
            raise BadFileError(folder, f"this folder has no {name}", hint)
    config = Fields.from_json(folder / CONFIG_FILE)
    _check_is_plain(config)
    is_stabilized = config.get("use_rslora", bool, False)
    pairs = {
        name: Pair(a, b, _alpha(config, name) / (math.sqrt(a.rows) if is_stabilized else a.rows))
        for name, (a, b) in _paired(folder, read_safetensors(folder, TENSOR_FILE), _IN_PEFT).items()
    }
    return AdapterFile(folder, None, pairs)


def _check_is_plain(config: Fields) -> None:
    if (kind := config.get("peft_type", str)) != "LORA":
        raise BadFileError(config.path, f"the peft_type {quote(kind)} is not supported", MERGE_IT)
    for key, variant in _VARIANTS.items():
        if config.values.get(key):
            raise BadFileError(config.path, f"{variant} ({key}) is not supported", MERGE_IT)
    if config.get("bias", str, "none") != "none":
        raise BadFileError(config.path, "training the model's biases (bias) is not supported", MERGE_IT)
    if (start := config.values.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        cause = f"init_lora_weights {quote(start)} changes the model's own weights, which is not supported"
        raise BadFileError(config.path, cause, f"save it with path_initial_model_for_weight_conversion, or {MERGE_IT}")


def _alpha(config: Fields, module: str) -> float:
    """Gives the alpha of the first pattern that matches the end of the name. A rank shows in the tensors' shapes."""
    try:
        for pattern, alpha in config.get("alpha_pattern", dict[str, float], {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return alpha
    except re.error as error:
        raise config.wrong("alpha_pattern", "a map from regular expressions to numbers") from error
    return config.get("lora_alpha", float, 8.0)


def _paired(path: Path, tensors: dict[str, Weight], naming: re.Pattern[str]) -> dict[str, tuple[Weight, Weight]]:
    halves: dict[str, dict[str, Weight]] = {}
    for name, weight in tensors.items():
        if not (found := naming.fullmatch(name)):
            raise BadFileError(path, f"llmsrv adapts only linear layers, and cannot apply {quote(name)}", MERGE_IT)
        halves.setdefault(found[1], {})[found[2].lower()] = weight
    if not halves:
        raise BadFileError(path, "the adapter has no tensors")
    pairs = {}
    for name, both in halves.items():
        if len(both) < 2:
            raise BadFileError(path, f"{quote(name)} lacks one of its two matrices")
        a, b = both["a"], both["b"]
        if len(a.shape) != 2 or len(b.shape) != 2 or a.rows != b.columns:
            raise BadFileError(path, f"llmsrv adapts only linear layers, and cannot apply {quote(name)}", MERGE_IT)
        # Every backend has kernels for floats of any width, and the CPU's for A take only F32.
        pairs[name] = a if a.type == "F32" else a.converted("F32"), b if b.type in FLOAT_TYPES else b.converted("F32")
    return pairs
