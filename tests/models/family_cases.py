"""A tiny config.json for each family and variant. Windows and original contexts are shorter than the prompt.

After a change here, record the case again, as docs/internals/adding-a-family.md says.
"""

from tests import tiny
from tests.models.cases import LLAMA3_ROPE, PROMPT

_USUAL = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "bos_token_id": tiny.BOS_ID,
    "eos_token_id": tiny.EOS_ID,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
_LONGROPE = {
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 32,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.5, 2.0, 4.0, 7.0, 11.0, 16.0],
    },
}
_GEMMA = {"head_dim": 32, "tie_word_embeddings": True}
_WINDOWED = _GEMMA | {"sliding_window": 7, "query_pre_attn_scalar": 32}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_GEMMA4 = _GEMMA | {
    "sliding_window": 7,
    "global_head_dim": 64,
    "final_logit_softcapping": 8.0,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "layer_types": [_LOCAL, _GLOBAL],
    "rope_parameters": {
        _LOCAL: {"rope_type": "default", "rope_theta": 500.0},
        _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 20000.0},
    },
}
_HYBRID = {
    "head_dim": 32,
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
# Of the prompt's ten blocks, a token sees three.
_QWEN4 = _HYBRID | {
    "hc_lowrank": 32,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
# The prompt has the token that ends an n-gram.
_NGRAMS = {"heads_per_ngram": 1, "ngram_vocab_size_base": 50, "split_ngram_parts": 4, "eos_token_id": PROMPT[16]}
_QWEN4_MOE = _QWEN4 | _EXPERTS | _NGRAMS | {"shared_expert_intermediate_size": 32, "num_hidden_layers": 2}
_OSS = _MIXTRAL | {"head_dim": 32, "sliding_window": 7, "intermediate_size": 64}
_OLDER = {
    "layer_norm_epsilon": 1e-5,
    "num_key_value_heads": None,
    "intermediate_size": None,
    "tie_word_embeddings": True,
}
_BERT = {"layer_norm_eps": 1e-5, "type_vocab_size": 2, "num_key_value_heads": None}
# The converter insists on these keys of the published config.
_NOMIC = {
    "n_positions": 8192,
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
} | dict.fromkeys(
    ("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved"), False
)
_MODERN_BERT = dict.fromkeys(("num_key_value_heads", "rms_norm_eps", "rope_theta")) | {
    "num_hidden_layers": 4,
    "layer_norm_eps": 1e-5,
    "local_attention": 14,
    "global_attn_every_n_layers": 3,
    "global_rope_theta": 20000.0,
    "local_rope_theta": 500.0,
    "cls_token_id": tiny.BOS_ID,
    "sep_token_id": tiny.EOS_ID,
}
_MINISTRAL = {
    "head_dim": 32,
    "rope_theta": None,
    "rope_parameters": _YARN
    | {"type": "yarn", "rope_theta": 1e6, "factor": 64.0, "original_max_position_embeddings": 8}
    | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1}
_GRANITE_HYBRID = _GRANITE | {
    "layer_types": ["mamba", "attention"],
    "position_embedding_type": "nope",
    "shared_intermediate_size": 96,
    "mamba_n_heads": 2,
    "mamba_d_head": 64,
    "mamba_n_groups": 1,
    "mamba_d_state": 32,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_chunk_size": 16,
}
_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
_NEMOTRON = {
    "num_hidden_layers": 4,
    "rms_norm_eps": None,
    "layer_norm_epsilon": 1e-5,
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "n_groups": 2,
    "ssm_state_size": 16,
    "conv_kernel": 4,
    "chunk_size": 16,
}
_NEMOTRON_MOE = _NEMOTRON | {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
}
_LFM2 = {"rms_norm_eps": None, "norm_eps": 1e-5}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
_PIXTRAL = {
    "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 8},
    "tie_word_embeddings": False,
    "image_token_index": 0,
}
_QWEN_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "depth": 1,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 64,
}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_QWEN3_VL = {
    "head_dim": 32,
    "rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True},
}
_UNIFIED = {key: value for key, value in _GEMMA4.items() if key != "hidden_size_per_layer_input"}
_UNIFIED["moe_intermediate_size"] = None  # the converter insists on the key
_MUSE = {
    "head_dim": 32,
    "num_hidden_layers": 4,
    "sliding_window": 7,
    "qk_scale_factor": 1.7,
    "output_multiplier": 1.9,
    "final_logit_softcapping": 8.0,
}
_GLM = {
    "head_dim": 32,
    "attention_bias": True,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.8,
    "num_nextn_predict_layers": 0,
}
_LAGUNA = _EXPERTS | {
    "head_dim": 32,
    "rope_theta": None,
    "shared_expert_intermediate_size": 64,
    "moe_routed_scaling_factor": 2.5,
}
_LAGUNA_ROPE = {_GLOBAL: _YARN | {"rope_theta": 20000.0, "partial_rotary_factor": 0.5}}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 96,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 64,
    "v_head_dim": 48,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_DEEPSEEK3 = _LATENT | {
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 0,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
_MISTRAL4 = _LATENT | {"first_k_dense_replace": 0, "rope_theta": None, "rope_parameters": _MINISTRAL["rope_parameters"]}

_CASES = {
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "llama3": ("llama", {"rope_scaling": LLAMA3_ROPE}),
    "qwen2-fused": ("qwen2", {}),
    "mixtral": ("mixtral", _MIXTRAL),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-yarn": ("qwen2", {"rope_scaling": _YARN}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    # As DeepSeek's distilled Qwen3 is published. Both oracles ignore its attn_factor, which the converter copies.
    "qwen3-yarn": ("qwen3", {"head_dim": 32, "rope_scaling": _YARN | {"attn_factor": 0.8782}}),
    "qwen3moe": ("qwen3_moe", _EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", _HYBRID),
    "qwen35moe": ("qwen3_5_moe_text", _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen35moe-fused": ("qwen3_5_moe_text", _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3next": (
        "qwen3_next",
        _HYBRID
        | _EXPERTS
        | {"shared_expert_intermediate_size": 64, "rope_parameters": None, "partial_rotary_factor": 0.25},
    ),
    "qwen4": (
        "qwen4_text",
        _QWEN4
        | {"num_hidden_layers": 2, "layer_types": [_GLOBAL, "linear_attention"], "hc_count": 3}
        | {"indexer_n_heads": 6, "indexer_compress_ratio": 3, "rope_parameters": _HYBRID["rope_parameters"] | _YARN},
    ),
    "qwen4moe": (
        "qwen4_moe_text",
        _QWEN4_MOE
        | {"num_hidden_layers": 3, "layer_types": ["linear_attention", _GLOBAL, "linear_attention"], "hc_count": 2}
        | {"ple_layer_ids": [1, 3], "ngram_size": 4, "heads_per_ngram": 2, "ple_embed_dim": 48}
        | {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": False},
    ),
    "qwen2vl": (
        "qwen2_5_vl",
        {
            "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
            "vision_config": _QWEN_TOWER | {"fullatt_block_indexes": [0]},
        },
    ),
    "ministral3": ("ministral3", _MINISTRAL),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | _MIXTRAL),
    "granitehybrid": ("granitemoehybrid", _GRANITE_HYBRID | _NO_EXPERTS),
    "granitehybrid-moe": ("granitemoehybrid", _GRANITE_HYBRID | _MIXTRAL | {"intermediate_size": 32}),
    "granite4": (
        "granitemoehybrid",
        _GRANITE_HYBRID | _NO_EXPERTS | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "nemotron-h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M*M-"}),
    "nemotron-h-moe": ("nemotron_h", _NEMOTRON_MOE | {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E"}),
    "nemotron-h-latent": (
        "nemotron_h",
        _NEMOTRON_MOE
        | {"num_hidden_layers": None, "layers_block_type": ["mamba", "attention", "moe"], "moe_latent_size": 32},
    ),
    "lfm2": (
        "lfm2",
        _LFM2 | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_ff_dim": 130, "block_multiple_of": 32},
    ),
    "lfm2moe": ("lfm2_moe", _LFM2 | _EXPERTS | {"layer_types": ["conv", _GLOBAL], "num_dense_layers": 1}),
    "glm4moe": ("glm4_moe", _GLM),
    "glm4moe-groups": (
        "glm4_moe",
        _GLM | {"use_qk_norm": True, "n_group": 4, "topk_group": 2, "norm_topk_prob": False},
    ),
    "deepseek2-lite": (
        "deepseek_v2",
        _LATENT | {"q_lora_rank": None, "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek3": ("deepseek_v3", _DEEPSEEK3 | {"n_group": 4, "topk_group": 2}),
    "glm4moe-lite": ("glm4_moe_lite", _LATENT | {"scoring_func": "sigmoid", "num_nextn_predict_layers": 0}),
    "minimax-m2": ("minimax_m2", _MIXTRAL | {"head_dim": 32, "rotary_dim": 16, "scoring_func": "sigmoid"}),
    "laguna": (
        "laguna",
        _LAGUNA
        | {"sliding_window": 7, "layer_types": [_GLOBAL, _LOCAL], "num_attention_heads_per_layer": [4, 6]}
        | {"rope_parameters": _LAGUNA_ROPE | {_LOCAL: {"rope_type": "default", "rope_theta": 500.0}}},
    ),
    "laguna-full": (
        "laguna",
        _LAGUNA | {"sliding_window": 0, "gating": "per-element", "rope_parameters": _LAGUNA_ROPE},
    ),
    "gemma": ("gemma", _GEMMA | {"hidden_act": "gelu"}),
    "gemma2": ("gemma2", _WINDOWED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 8.0}),
    "gemma3": (
        "gemma3_text",
        _WINDOWED
        | {
            "num_hidden_layers": 6,
            "rope_local_base_freq": 500.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma4": ("gemma4_text", _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4-small": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 6, "layer_types": [_LOCAL, _GLOBAL] * 3, "num_kv_shared_layers": 2}
        | {
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32},
    ),
    "phi4": ("phi3", {"original_max_position_embeddings": 512, "tie_word_embeddings": True}),
    "phi3": ("phi3", _LONGROPE),
    "gpt-oss": ("gpt_oss", _OSS | {"rope_scaling": _YARN}),
    "falcon-7b": ("falcon", _OLDER | {"multi_query": True, "num_kv_heads": 1}),
    "falcon-40b": ("falcon", _OLDER | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "gpt2": ("gpt2", _OLDER | {"n_ctx": 512}),
    "bert": ("bert", _BERT),
    "nomic-bert": ("nomic_bert", _BERT | _NOMIC),
    "roberta": ("roberta", _BERT | {"type_vocab_size": 1, "pad_token_id": 1}),
    "xlm-roberta": ("xlm-roberta", _BERT | {"type_vocab_size": 1, "pad_token_id": 1}),
    "mpnet": ("mpnet", {"layer_norm_eps": 1e-5, "num_key_value_heads": None, "pad_token_id": 1}),
    "modern-bert": ("modernbert", _MODERN_BERT),
    "gemma-embedding": (
        "gemma3_text",
        _WINDOWED
        | {"num_hidden_layers": 6, "sliding_window": 14, "rope_local_base_freq": 500.0}
        | {"use_bidirectional_attention": True},
    ),
    # GGUF cannot say what sets these apart, or llama.cpp does not heed it.
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3moe-unnormed": ("qwen3_moe", _EXPERTS | {"head_dim": 32, "norm_topk_prob": False, "mlp_only_layers": [0]}),
    "deepseek3-halves": (
        "deepseek_v3",
        _DEEPSEEK3
        | {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False}
        | {"rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    ),
    "phi3-window": ("phi3", {"sliding_window": 7}),
    "gpt-oss-smooth": ("gpt_oss", _OSS | {"rope_scaling": _YARN | {"truncate": False}}),
}
# The whole model's type and settings, and then those of its text_config.
_MULTIMODAL = {
    "qwen3vl": ("qwen3_vl", {"vision_config": _QWEN3_TOWER, "tie_word_embeddings": True}, "qwen3_vl_text", _QWEN3_VL),
    "qwen3vlmoe": (
        "qwen3_vl_moe",
        {"vision_config": _QWEN3_TOWER},
        "qwen3_vl_moe_text",
        _QWEN3_VL | _EXPERTS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    ),
    "qwen4exp": (
        "qwen4_exp",
        {"vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": []}},
        "qwen4_exp_text",
        _QWEN4_MOE
        | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", _GLOBAL]}
        | {"ple_layer_ids": [2], "output_gate_type": "sigmoid", "num_experts": 4, "num_experts_per_tok": 2}
        | {"hc_count": 4, "ngram_size": 3, "ple_conv_kernel_size": 4},
    ),
    "mistral3": (
        "mistral3",
        _PIXTRAL,
        "mistral",
        {"head_dim": 32, "sliding_window": None},
    ),
    # The converter drops the growth of queries, so here it starts beyond the prompt.
    "mistral4": (
        "mistral3",
        _PIXTRAL,
        "mistral4",
        _MISTRAL4
        | {"rope_parameters": _MINISTRAL["rope_parameters"] | {"factor": 4.0, "original_max_position_embeddings": 128}},
    ),
    "mistral4-growth": ("mistral3", _PIXTRAL, "mistral4", _MISTRAL4),
    "kimi-k25": (
        "kimi_k25",
        {"vision_config": _TOWER | {"pos_emb_height": 2, "pos_emb_width": 2}, "tie_word_embeddings": False}
        | {"architectures": ["KimiK25ForConditionalGeneration"]},
        "kimi_k2",
        _DEEPSEEK3,
    ),
    "gemma4-unified": (
        "gemma4_unified",
        {
            "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
            "audio_config": {"audio_embed_dim": 16},
        },
        "gemma4_unified_text",
        _UNIFIED | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "muse-glimmer": (
        "muse_glimmer",
        {
            "vision_config": _TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
            "out_hidden_size": 64,
            "projector_hidden_size": 16,
        },
        "muse_glimmer_text",
        _MUSE,
    ),
}


def _config(kind, own):
    """A None removes one of the usual keys."""
    merged = _USUAL | {"model_type": kind} | own
    return {key: value for key, value in merged.items() if value is not None or key not in _USUAL}


CONFIGS = {name: _config(*case) for name, case in _CASES.items()} | {
    name: {"model_type": kind, "text_config": _config(*text)} | own for name, (kind, own, *text) in _MULTIMODAL.items()
}
SAFETENSORS_ONLY = ("mpnet", "qwen2-window", "qwen3moe-unnormed", "phi3-window", "gpt-oss-smooth")
SAFETENSORS_ONLY += ("qwen4", "qwen4moe")
SAFETENSORS_ONLY += ("mistral4-growth", "deepseek3-halves")
IN_GGUF = [name for name in CONFIGS if name not in SAFETENSORS_ONLY]
CPU_ONLY = ("qwen4exp", "qwen4", "qwen4moe")
# llama.cpp tops an unfinished block up with stray tokens, so it follows the model only where one token is lacking.
LLAMA_CPP_ROWS = {"qwen4exp": [2, 18, 38]}
# Their last hidden states are compared, in place of log-probabilities.
ENCODERS = ("bert", "nomic-bert", "roberta", "xlm-roberta", "mpnet", "modern-bert", "gemma-embedding")
# The class of transformers, if it is not AutoModelForCausalLM, or AutoModel for an encoder.
AUTO_CLASSES = dict.fromkeys(["qwen2vl", *_MULTIMODAL], "AutoModelForImageTextToText")
# transformers writes no MTP layers.
CONVERTER_FLAGS = {name: ["--no-mtp"] for name in ("qwen35", "qwen35moe", "qwen3next")}
CONVERTER_FLAGS["qwen2-fused"] = ["--fuse-qkv"]
CONVERTER_FLAGS["qwen35moe-fused"] = ["--no-mtp", "--fuse-qkv", "--fuse-gate-up-exps"]
# llama.cpp knows a model without a query LoRA only by its number of layers.
PEER_FLAGS = {"deepseek2-lite": ["--override-kv", "deepseek2.attention.q_lora_rank=int:0"]}
# The converter needs the config as it is published, which is as it is here, and not as transformers now rewrites it.
CONVERTED_AS_PUBLISHED = ("granitehybrid", "granitehybrid-moe", "granite4", "nemotron-h", "qwen4exp")
# Tensors that the converter expects transposed from how transformers now saves them. transformers reads both.
TRANSPOSED = {"qwen3vlmoe": ["experts.gate_up_proj", "experts.down_proj"]}
