"""Writes LoRA adapters as PEFT and llama.cpp's converter do."""

import json

import gguf
import numpy as np

from tests import tiny


def random_pairs(shapes, seed=0, rank=3):
    rng = np.random.default_rng(seed)
    return {
        name: (
            rng.standard_normal((rank, inputs), np.float32) / inputs**0.5,
            rng.standard_normal((outputs, rank), np.float32) / 8,
        )
        for name, (outputs, inputs) in shapes.items()
    }


def write_peft(folder, pairs, more=None, **config):
    folder.mkdir()
    tensors = {
        f"base_model.model.{name}.lora_{half}.weight": np.ascontiguousarray(values)
        for name, pair in pairs.items()
        for half, values in zip("AB", pair, strict=True)
    }
    encoded = {name: tiny.Tiny().encode(values) for name, values in (tensors | (more or {})).items()}
    tiny.write_tensor_file(folder / "adapter_model.safetensors", encoded)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 3, "lora_alpha": 6} | config))
    return folder


def write_gguf(path, pairs, architecture="llama", kind="F32", metadata=None):
    encoding = gguf.GGMLQuantizationType[kind]
    tensors = {
        f"{name}.weight.lora_{half}": (encoding, gguf.quantize(np.ascontiguousarray(values), encoding))
        for name, pair in pairs.items()
        for half, values in zip("ab", pair, strict=True)
    }
    usual = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    return tiny.save_gguf(path, usual | {"adapter.lora.alpha": 6.0} | (metadata or {}), tensors)
