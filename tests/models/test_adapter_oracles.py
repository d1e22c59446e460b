"""Seeded adapters for the real SmolLM2, through a server, against PEFT and llama-server."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from llmsrv.models import load_model
from tests.models.cases import log_probabilities
from tests.models.oracles import PEER, llama_server, run_oracle_script
from tests.server.running import serve
from tests.tiny import smol_folder

SOURCE = os.environ.get("LLMSRV_PEER_SOURCE")
pytestmark = [pytest.mark.oracle, pytest.mark.skipif(not (SOURCE and PEER), reason="it needs llama.cpp's converters")]

TEXT = "The harbour at Velmar was rebuilt three times before anyone thought to ask why it kept silting up. The first"
LENGTHS = (3, 12, 22)
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 1, "down_proj": 2}, "use_rslora": True}
CONFIGS = {
    "lora-a": {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "k_proj", "v_proj"]},
    "lora-b": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"},
    "patterns": {"r": 5, "lora_alpha": 4, "target_modules": "all-linear", **PATTERNS},
}
CONVERTED = ("lora-a", "lora-b")  # the converter drops patterns and rsLoRA


def convert(script, source, target, *flags):
    python = os.environ.get("LLMSRV_ORACLE_PYTHON", sys.executable)
    words = python, Path(SOURCE) / script, source, "--outfile", target, *flags
    subprocess.run(words, check=True, capture_output=True)
    return target


def likeliest(client, tokens, number):
    """Gives the 20 best tokens' log-probabilities after each of a few prefixes, by the row and the token."""
    found = {}
    for length in LENGTHS:
        body = {"prompt": tokens[:length], "n_predict": 1, "n_probs": 20, "temperature": 0, "cache_prompt": False}
        reply = client.post("/completion", json=body | {"lora": [{"id": number, "scale": 1}]}).json()
        best = reply["completion_probabilities"][0]["top_logprobs"]
        found |= {(length - 1, each["id"]): each["logprob"] for each in best}
    return found


def test_both_formats_on_both_formats_match_peft_and_llama_server(tmp_path):
    folder = smol_folder()
    tokens = load_model(folder).tokenizer.encode(TEXT, add_special=False, parse_special=False)
    jobs = {
        name: {"folder": folder, "seed": seed, "config": config, "tokens": tokens}
        for seed, (name, config) in enumerate(CONFIGS.items(), 1)
    }
    run_oracle_script("run_peft.py", jobs, tmp_path)
    of_peft = {name: log_probabilities(np.load(tmp_path / name / "logits.npy")) for name in CONFIGS}
    file = convert("convert_hf_to_gguf.py", folder, tmp_path / "smol.gguf", "--outtype", "f16")
    files = [
        convert(
            "convert_lora_to_gguf.py", tmp_path / name, tmp_path / f"{name}.gguf", "--outtype", "f32", "--base", folder
        )
        for name in CONVERTED
    ]
    with llama_server(file, "-c", "512", "--lora", ",".join(map(str, files))) as peer:
        of_peer = {name: likeliest(peer, tokens, number) for number, name in enumerate(CONVERTED)}

    adapters = [*files, *(tmp_path / name for name in CONFIGS)]
    for model in (file, folder):
        with serve(model, "-c", 512, "--lora", ",".join(map(str, adapters))) as server:
            for number, adapter in enumerate(adapters):
                ours, peer = likeliest(server, tokens, number), of_peer.get(adapter.stem)
                errors = {"PEFT": max(abs(value - of_peft[adapter.stem][key]) for key, value in ours.items())}
                if peer:
                    shared = ours.keys() & peer.keys()
                    assert len(shared) > 0.9 * len(ours)
                    errors["llama-server"] = max(abs(ours[key] - peer[key]) for key in shared)
                print(f"{adapter.name} on {model.suffix or 'a folder'}:", {k: f"{v:.4f}" for k, v in errors.items()})
                assert max(errors.values()) < 0.05
