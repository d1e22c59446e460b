"""Answers a list of jobs with transformers: run_transformers.py JOBS.json OUT_FOLDER.

It is a program of its own because transformers and llmsrv need different versions of the tokenizers library.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

_CLASSES = {"write": AutoModelForCausalLM, "encode": AutoModel, "rank": AutoModelForSequenceClassification}


def answer(job, out):
    result, task = {}, job.get("task", "write")
    if "tokens" in job:
        inputs = {"input_ids": torch.tensor([job["tokens"]])}
    else:
        tokenizer = AutoTokenizer.from_pretrained(job["folder"])
        if "messages" in job:
            result["prompt"] = tokenizer.apply_chat_template(
                job["messages"], tokenize=False, add_generation_prompt=True
            )
        texts = job.get("texts") or [result["prompt"]]
        inputs = tokenizer(*texts, add_special_tokens="texts" in job, return_tensors="pt")
        result["tokens"] = inputs["input_ids"][0].numpy()
    model, report = _CLASSES[task].from_pretrained(
        job["folder"], dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report  # it would make them up
    with torch.no_grad():
        result["logits"] = model(**inputs)[0][0].numpy()
    np.savez(out, **result)


if __name__ == "__main__":
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        answer(job, Path(sys.argv[2]) / f"{name}.npz")
