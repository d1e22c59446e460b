"""A tiny DeepSeek V4, rebuilt from its record. It is not among the shared cases, for two reasons.

llama.cpp's converter reads only the form that DeepSeek publishes, with experts in FP4. And llama.cpp fixes the longer
blocks at 128 tokens, so the prompt must be several times that.
"""

import gguf
import numpy as np

from tests import tiny
from tests.models.deepseek4_weights import with_tables_and_fp4
from tests.models.family_files import read_record
from tests.models.recipes import rebuild
from tests.models.seeded_weights import seeded_tensors

NAME = "deepseek4"
PROMPT = np.random.RandomState(4).randint(0, 300, 400).tolist()
ROWS = [0, 3, 60, 126, 127, 255, 300, 399]  # before, at and after the ends of blocks

# In the published spelling. The last ratio is that of the MTP layer.
CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": tiny.VOCAB_SIZE,
    "bos_token_id": tiny.BOS_ID,
    "eos_token_id": tiny.EOS_ID,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 12,
    "compress_ratios": [4, 128, 0, 0],
    "index_n_heads": 32,
    "index_head_dim": 64,
    "index_topk": 8,
    "max_position_embeddings": 1024,
    "qk_rope_head_dim": 32,
    "rope_theta": 500.0,
    "compress_rope_theta": 8000.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 256,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "num_hash_layers": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.0,
}


def sampled(log_probabilities):
    return [round(float(each), 5) for each in log_probabilities[ROWS, ::40].ravel()]


def folder_tensors(layout=None):
    return with_tables_and_fp4(seeded_tensors(layout or read_record(NAME)["safetensors"]), CONFIG["n_routed_experts"])


def file_tensors():
    sources = folder_tensors()
    return {name: rebuild(recipe, sources) for name, recipe in read_record(NAME)["gguf"].items()}


def write_folder(folder, *, config=None, tensors=None):
    """Returns the folder. `config` and `tensors` replace the recorded ones as a whole."""
    return tiny.save_folder(folder, config or read_record(NAME)["config"], tensors or folder_tensors(), tiny.Tiny())


def write_file(path, weight_type="F32", expert_type="MXFP4", *, metadata=None, tensors=None):
    """Returns the file. As in llama.cpp's quantizer, `weight_type` is for every matrix but the routers'."""

    def encode(name, values):
        if "tid2eid" in name:
            return gguf.GGMLQuantizationType.I32, values.astype(np.int32)
        is_kept = values.ndim == 1 or "gate_inp" in name
        kind = gguf.GGMLQuantizationType["F32" if is_kept else expert_type if "_exps" in name else weight_type]
        return kind, gguf.quantize(np.ascontiguousarray(values, np.float32), kind)

    encoded = {name: encode(name, values) for name, values in (file_tensors() | (tensors or {})).items()}
    settings = read_record(NAME)["metadata"] | tiny.tokenizer_metadata(tiny.Tiny()) | (metadata or {})
    return tiny.save_gguf(path, settings, encoded)
