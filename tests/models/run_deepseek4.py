"""Does run_converter.py's work for DeepSeek V4: run_deepseek4.py JOB.json.

transformers gets the folder as it saves one, and the converter a copy in the form that DeepSeek publishes.
"""

import json
import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from deepseek4_weights import as_published, with_tables_and_fp4
from run_converter import convert
from safetensors.numpy import load_file, save_file
from seeded_weights import seeded_tensors


def main(job):
    folder, published, auto = Path(job["folder"]), Path(job["published_folder"]), transformers.AutoModelForCausalLM
    shutil.copytree(folder, published)
    config = transformers.AutoConfig.from_pretrained(folder)
    auto.from_config(config).save_pretrained(folder)
    layout = {
        name: {"shape": list(values.shape)} | ({"mean": 1} if (values == 1).all() else {})
        for name, values in sorted(load_file(folder / "model.safetensors").items())
    }
    Path(f"{folder}.layout.json").write_text(json.dumps(layout))
    tensors = with_tables_and_fp4(seeded_tensors(layout), config.n_routed_experts)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report  # it would make them up
    with torch.no_grad():
        np.save(f"{folder}.npy", model(input_ids=torch.tensor([job["tokens"]]))[0][0].numpy())
    if job["source"]:
        save_file(as_published(tensors), published / "model.safetensors", {"format": "pt"})
        convert(published, job)


if __name__ == "__main__":
    sys.dont_write_bytecode = True  # into llama.cpp's folder
    logging.basicConfig(level=logging.ERROR)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    main(json.loads(Path(sys.argv[1]).read_text()))
