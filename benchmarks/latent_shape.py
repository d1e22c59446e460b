"""The settings and tensors of GLM-4.7-Flash's first 5 layers, with 16 of its 64 experts and tied embeddings."""

from typing import Any

from benchmarks.model_writer import Layout, Shapes

_LAYERS, _EXPERTS = 5, 16
_WIDTH, _DENSE_SIZE, _EXPERT_SIZE = 2048, 10240, 1536
_HEADS, _QUERY_RANK, _LATENT, _ROPE_DIMS, _PLAIN_DIMS, _VALUE_SIZE = 20, 768, 512, 64, 192, 256

_SETTINGS: dict[str, Any] = {
    "block_count": _LAYERS,
    "context_length": 202752,
    "embedding_length": _WIDTH,
    "feed_forward_length": _DENSE_SIZE,
    "leading_dense_block_count": 1,
    "attention.head_count": _HEADS,
    "attention.head_count_kv": 1,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.q_lora_rank": _QUERY_RANK,
    "attention.kv_lora_rank": _LATENT,
    "attention.key_length": _LATENT + _ROPE_DIMS,
    "attention.value_length": _LATENT,
    "attention.key_length_mla": _PLAIN_DIMS + _ROPE_DIMS,
    "attention.value_length_mla": _VALUE_SIZE,
    "rope.freq_base": 1e6,
    "rope.dimension_count": _ROPE_DIMS,
    "expert_count": _EXPERTS,
    "expert_used_count": 4,
    "expert_shared_count": 1,
    "expert_feed_forward_length": _EXPERT_SIZE,
    "expert_gating_func": 2,
    "expert_weights_scale": 1.8,
    "expert_weights_norm": True,
}
_ATTENTION: Shapes = {
    "attn_norm.weight": (_WIDTH,),
    "attn_q_a.weight": (_QUERY_RANK, _WIDTH),
    "attn_q_a_norm.weight": (_QUERY_RANK,),
    "attn_q_b.weight": (_HEADS * (_PLAIN_DIMS + _ROPE_DIMS), _QUERY_RANK),
    "attn_kv_a_mqa.weight": (_LATENT + _ROPE_DIMS, _WIDTH),
    "attn_kv_a_norm.weight": (_LATENT,),
    "attn_k_b.weight": (_HEADS, _LATENT, _PLAIN_DIMS),
    "attn_v_b.weight": (_HEADS, _VALUE_SIZE, _LATENT),
    "attn_output.weight": (_WIDTH, _HEADS * _VALUE_SIZE),
    "ffn_norm.weight": (_WIDTH,),
}


def _ffn(suffix: str, size: int, *count: int) -> Shapes:
    inward, outward = (*count, size, _WIDTH), (*count, _WIDTH, size)
    return {f"ffn_{part}{suffix}.weight": outward if part == "down" else inward for part in ("gate", "up", "down")}


def glm_flash(vocabulary_size: int) -> Layout:
    sparse: Shapes = {"ffn_gate_inp.weight": (_EXPERTS, _WIDTH), "exp_probs_b.bias": (_EXPERTS,)}
    sparse |= _ffn("_exps", _EXPERT_SIZE, _EXPERTS) | _ffn("_shexp", _EXPERT_SIZE)
    found: Shapes = {"token_embd.weight": (vocabulary_size, _WIDTH), "output_norm.weight": (_WIDTH,)}
    for index in range(_LAYERS):
        layer = _ATTENTION | (sparse if index else _ffn("", _DENSE_SIZE))
        found |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return "deepseek2", {f"deepseek2.{key}": value for key, value in _SETTINGS.items()}, found
