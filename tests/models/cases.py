"""The tiny models that are compared with transformers, and how their logits are computed."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from llmsrv.backend import PAGE_TOKENS, Batch, LogitsRequest, RunnerOptions, Span
from llmsrv.backend.reference.runner import ReferenceBackend
from llmsrv.graph import KvFormat

GOLDEN = Path(__file__).with_name("golden.json")

PROMPT = [(37 * n * n + 11) % 300 for n in range(40)]

SAMPLED_ROWS = [0, 19, 39]

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # short, so that dimensions fall in all three bands
}

CASES = {
    "llama2": {"heads": 4, "kv_heads": 4, "seed": 1},
    "llama2-linear-biases": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "biases": True, "seed": 2},
    "llama3": {"heads": 4, "kv_heads": 2, "rope_base": 500000.0, "rope_scaling": LLAMA3_ROPE, "tied": True, "seed": 3},
    "mistral": {"heads": 4, "kv_heads": 2, "head_size": 32, "window": 7, "seed": 4},
}


def logits_of(model, tokens=PROMPT, backend=None, scales=()):
    """[tokens, vocabulary], or an encoder's [tokens, width]; by default from the reference backend."""
    pages = -(-len(tokens) // PAGE_TOKENS)
    runner = (backend or ReferenceBackend()).compile(model.graph, RunnerOptions(pages, KvFormat("f32", "f32")))
    rows, spans = range(len(tokens)), [Span(0, len(tokens), list(range(pages)))]
    batch = Batch(tokens, spans, adapter_scales=np.tile(np.float32(scales), (len(tokens), 1)) if scales else None)
    if model.graph.longest_input:
        return runner.start(replace(batch, last_hidden_rows=list(rows))).collect().last_hidden
    batch = replace(batch, logits_requests=[LogitsRequest(row, 0) for row in rows])
    return np.array([scores.all_logits for scores in runner.start(batch).collect().scores])


def log_probabilities(logits):
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def sample(logits):
    """The few logits that golden.json keeps."""
    return np.asarray(logits)[SAMPLED_ROWS, ::40].ravel()
