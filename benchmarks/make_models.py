"""Writes the GGUF files that the published figures are measured on. A file that is already there is kept.

    python -m benchmarks.make_models smol-Q8_0 b1-Q4_K_M --quantize llama-quantize

A name is a model and a weight type. Any type but F16 is made from the F16 file, by llama.cpp's llama-quantize.

smol    SmolLM2-135M-Instruct, with its real weights.
b1      Llama 3.2 1B's layer shapes, with seeded random weights and SmolLM2's vocabulary, for speed only. Its rows are
        multiples of 256, so K-quants apply to every matrix, which is not so for SmolLM2's 576.
latent  The first 5 layers of GLM-4.7-Flash, with 16 experts, made in the same way.
mamba   The first 10 layers of Granite 4.0 H Micro, 9 of them Mamba-2, made in the same way.
conv    The first 9 layers of LFM2-1.2B, 6 of them short convolutions, made in the same way.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks import latent_shape, recurrent_shapes
from benchmarks.model_writer import Layout, Shapes, write_model
from llmsrv.formats.safetensors_file import read_safetensors
from llmsrv.system.errors import StartupError
from tests.tiny import smol_folder

Config = dict[str, Any]  # as in config.json

_VOCABULARY_SIZE = 49152  # SmolLM2's
_B1: Config = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
}


def _json(name: str) -> Any:
    return json.loads((smol_folder() / name).read_bytes())


def _settings(config: Config) -> dict[str, Any]:
    return {
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.rope.freq_base": float(config["rope_theta"]),
        "llama.rope.dimension_count": config["hidden_size"] // config["num_attention_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
    }


def _vocabulary() -> dict[str, Any]:
    tokenizer = _json("tokenizer.json")
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    types = [gguf.TokenType.NORMAL.value] * len(ids)
    for added in tokenizer["added_tokens"]:
        types[added["id"]] = gguf.TokenType.CONTROL.value
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": _json("tokenizer_config.json")["chat_template"],
    }


def _is_small(shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or min(shape[-2:]) < 32


def _write_f16(path: Path, family: str, settings: dict[str, Any], shapes: Shapes, values: Iterable[np.ndarray]) -> None:
    """Writes matrices in F16, and vectors and other small tensors in F32, as the converter does."""
    general = {"general.name": path.stem, "general.file_type": gguf.LlamaFileType.MOSTLY_F16.value}
    tensors = [(name, "F32" if _is_small(shape) else "F16", shape) for name, shape in shapes.items()]
    data = (each if _is_small(each.shape) else each.astype(np.float16) for each in values)
    write_model(path, family, general | settings | _vocabulary(), tensors, data)


def _write_smol(path: Path) -> None:
    config, weights = _json("config.json"), read_safetensors(smol_folder())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rope_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

    def values() -> Iterator[np.ndarray]:
        for name, weight in weights.items():
            floats = gguf.dequantize(weight.data, gguf.GGMLQuantizationType[weight.type])
            if heads := rope_heads.get(name.split(".")[-2]):
                # Hugging Face's rope pairs the two halves of a head, and GGUF's pairs neighbours.
                floats = floats.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2)
            yield floats.reshape(weight.shape)

    shapes = {names.get_name(name, try_suffixes=[".weight"]): weight.shape for name, weight in weights.items()}
    _write_f16(path, "llama", _settings(config), shapes, values())


def _b1(vocabulary: int) -> Layout:
    width, ffn = _B1["hidden_size"], _B1["intermediate_size"]
    kv = width // _B1["num_attention_heads"] * _B1["num_key_value_heads"]
    layer: Shapes = {
        "attn_norm": (width,),
        "ffn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (kv, width),
        "attn_v": (kv, width),
        "attn_output": (width, width),
        "ffn_gate": (ffn, width),
        "ffn_up": (ffn, width),
        "ffn_down": (width, ffn),
    }
    shapes: Shapes = {"token_embd.weight": (vocabulary, width), "output_norm.weight": (width,)}
    for index in range(_B1["num_hidden_layers"]):
        shapes |= {f"blk.{index}.{name}.weight": shape for name, shape in layer.items()}
    return "llama", _settings(_B1), shapes


def _write_random(layout: Callable[[int], Layout], path: Path) -> None:
    rng = np.random.default_rng(0)

    def values(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.endswith("ssm_a"):
            return -rng.uniform(0.01, 1, shape).astype(np.float32)
        if name.endswith(("norm.weight", "ssm_d")):
            return np.ones(shape, np.float32)
        is_of_a_recurrence = _is_small(shape) and ("ssm_" in name or "shortconv" in name)
        return rng.standard_normal(shape, np.float32) * (0.5 if is_of_a_recurrence else 0.02)

    family, settings, shapes = layout(_VOCABULARY_SIZE)
    _write_f16(path, family, settings, shapes, map(values, shapes, shapes.values()))


_WRITERS: dict[str, Callable[[Path], None]] = {
    "smol": _write_smol,
    "b1": partial(_write_random, _b1),
    "latent": partial(_write_random, latent_shape.glm_flash),
    "mamba": partial(_write_random, recurrent_shapes.granite_hybrid),
    "conv": partial(_write_random, recurrent_shapes.lfm2),
}


def make(name: str, folder: Path, quantize: str | Path | None) -> Path:
    """Returns the file of this name in `folder`, which it writes if it is missing."""
    if not (parts := re.fullmatch(rf"({'|'.join(_WRITERS)})-([A-Z][A-Z0-9_]+)", name)):
        raise StartupError(f"{name!r} is not a model and a weight type; write it as smol-Q8_0 or b1-Q4_K_M")
    (model, weight_type), path = parts.groups(), folder / f"{name}.gguf"
    if path.exists():
        return path
    if weight_type == "F16":
        folder.mkdir(parents=True, exist_ok=True)
        _WRITERS[model](path)
        return path
    if not (quantize and shutil.which(quantize)):
        raise StartupError(f"{name} needs llama.cpp's llama-quantize; give its path with --quantize")
    source, unfinished = make(f"{model}-F16", folder, None), path.with_suffix(".partial")
    done = subprocess.run([quantize, source, unfinished, weight_type], capture_output=True, text=True, errors="replace")
    if done.returncode:
        unfinished.unlink(missing_ok=True)
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise StartupError(f"{quantize} could not write {name} ({last_line}); check the weight type")
    return unfinished.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", metavar="NAME", nargs="+")
    parser.add_argument("--quantize", metavar="PROGRAM", help="llama.cpp's llama-quantize")
    parser.add_argument("--out", metavar="FOLDER", type=Path, default=Path("build/models"), help="(build/models)")
    options = parser.parse_args()
    try:
        for name in options.names:
            print(make(name, options.out, options.quantize), flush=True)
    except StartupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
