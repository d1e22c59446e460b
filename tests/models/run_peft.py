"""Makes seeded adapters with PEFT, and computes with each: run_peft.py JOBS.json OUT_FOLDER."""

import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM


def answer(job, out):
    torch.manual_seed(job["seed"])
    base = AutoModelForCausalLM.from_pretrained(job["folder"], dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(**job["config"])).eval()
    for name, tensor in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(tensor, std=0.05)
    model.save_pretrained(out)
    with torch.no_grad():
        np.save(out / "logits.npy", model(torch.tensor([job["tokens"]])).logits[0].numpy())


if __name__ == "__main__":
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        answer(job, Path(sys.argv[2]) / name)
