"""Knows how llama.cpp's converter reorders a matrix's rows, so that an adapter fits a model in the other format."""

import re
from collections.abc import Callable

import numpy as np

from llmsrv.graph import Ints

# These go by the modules of llmsrv.models.families.
# In each head of their queries and keys, the converter puts the two dimensions that turn together side by side.
_PAIRED = ("llama", "mistral3", "smollm3", "granite", "muse_glimmer", "nemotron_h")
_UNCHANGED = (
    *("qwen", "qwen35", "phi3", "gemma", "gemma4", "gemma_embedding", "gpt2", "gpt_oss", "falcon", "glm4_moe"),
    *("deepseek2", "minimax_m2", "laguna", "lfm2", "bert", "modern_bert"),
)
# The matrices that it changes in other ways.
_EXCEPTIONS = {"falcon": "attn_qkv", "qwen35": r"attn_qkv|attn_gate|ssm_\w+"}


def gguf_rows(family: str, gguf_name: str, rows: int, head_size: Callable[[], int]) -> Ints | None:
    """Gives for each row of the matrix in a folder its number in the GGUF file, or None if that is not known."""
    kind, order = gguf_name.rpartition(".")[2], np.arange(rows, dtype=np.int32)
    if family not in _PAIRED + _UNCHANGED or re.fullmatch(_EXCEPTIONS.get(family, ""), kind):
        return None
    if family in _PAIRED and kind in ("attn_q", "attn_k"):
        return order.reshape(-1, head_size() // 2, 2).swapaxes(1, 2).ravel()
    return order
