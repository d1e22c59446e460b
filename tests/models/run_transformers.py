"""Answers a list of jobs with transformers: run_transformers.py JOBS.json OUT_FOLDER.

It is a program of its own because transformers and llmsrv need different versions of the tokenizers library.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def answer(job, out):
    result = {}
    if "messages" in job:
        tokenizer = AutoTokenizer.from_pretrained(job["folder"])
        result["prompt"] = tokenizer.apply_chat_template(job["messages"], tokenize=False, add_generation_prompt=True)
        result["tokens"] = tokenizer.encode(result["prompt"], add_special_tokens=False)
    model = AutoModelForCausalLM.from_pretrained(job["folder"], dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        result["logits"] = model(torch.tensor([(job | result)["tokens"]])).logits[0].numpy()
    np.savez(out, **result)


if __name__ == "__main__":
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        answer(job, Path(sys.argv[2]) / f"{name}.npz")
