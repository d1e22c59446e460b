"""A tiny model with a tower for each projector, with its processor's settings and the size of its test image.

After a change here, record the case again, as docs/internals/adding-a-tower.md says.
"""

from typing import NamedTuple

from tests.models.family_cases import CONFIGS

IMAGE_TOKEN, BREAK_TOKEN, START_TOKEN = 290, 1, 292


class Case(NamedTuple):
    projector: str
    config: dict
    processor: dict  # preprocessor_config.json
    size: tuple[int, int]  # height and width, in pixels
    token_side: int = 8


_VIT = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN_VIT = {"hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_VIT = _QWEN_VIT | {"depth": 3, "patch_size": 4, "num_position_embeddings": 25}
_GEMMA4_VIT = _VIT | {"hidden_size": 48, "head_dim": 24, "num_key_value_heads": 2, "position_embedding_size": 210}
# The converter numbers the projector's matrices like layers, so it needs three of those.
_PIXTRAL_VIT = _VIT | {"num_hidden_layers": 3, "model_type": "pixtral", "head_dim": 16, "image_size": 64}

_COLOURS = {"image_mean": [0.4, 0.5, 0.7], "image_std": [0.2, 0.3, 0.25]}
_GEMMA4_PIXELS = {
    "do_normalize": False,
    "image_mean": [0.0, 0.0, 0.0],
    "image_std": [1.0, 1.0, 1.0],
    "patch_size": 4,
    "max_soft_tokens": 70,
}
_PIXTRAL_PIXELS = _COLOURS | {"patch_size": 4, "size": {"longest_edge": 64}}
_QWEN_PIXELS = _COLOURS | {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 6400}}
_QWEN_TOKENS = {"image_token_id": IMAGE_TOKEN, "vision_start_token_id": START_TOKEN}

_MISTRAL = CONFIGS["mistral3"]["text_config"] | {"num_hidden_layers": 1}
_QWEN35 = CONFIGS["qwen35"] | {"num_hidden_layers": 2, "full_attention_interval": 2}
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}


def _gemma4(text, vision):
    return {"model_type": "gemma4", "text_config": text, "vision_config": vision, "image_token_id": IMAGE_TOKEN}


CASES = {
    "idefics3": Case(
        "idefics3",
        {
            "model_type": "idefics3",
            "text_config": CONFIGS["llama3"] | {"architectures": ["VLlama3ForCausalLM"], "num_hidden_layers": 1},
            "vision_config": _VIT | {"image_size": 24},
            "scale_factor": 2,
            "image_token_id": IMAGE_TOKEN,
        },
        _COLOURS | {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}},
        (24, 24),
    ),
    "qwen3vl": Case(
        "qwen3vl_merger",
        CONFIGS["qwen3vl"]
        | _QWEN_TOKENS
        | {"text_config": CONFIGS["qwen3vl"]["text_config"] | {"num_hidden_layers": 3}}
        | {"vision_config": _QWEN3_VIT | {"deepstack_visual_indexes": [0, 2]}},
        _QWEN_PIXELS,
        (16, 56),
    ),
    "qwen35": Case(
        "qwen3vl_merger",
        {"model_type": "qwen3_5", "text_config": _QWEN35, "vision_config": _QWEN3_VIT | {"depth": 1}} | _QWEN_TOKENS,
        _QWEN_PIXELS,
        (40, 24),
    ),
    "qwen25vl": Case(
        "qwen2.5vl_merger",
        CONFIGS["qwen2vl"]
        | _QWEN_TOKENS
        | {"vision_config": _QWEN_VIT | {"depth": 4, "patch_size": 14, "fullatt_block_indexes": [1, 3]}},
        _COLOURS | {"min_pixels": 3136, "max_pixels": 78400},
        (140, 168),  # windows of four sizes
        28,
    ),
    "gemma3": Case(
        "gemma3",
        {
            "model_type": "gemma3",
            "text_config": CONFIGS["gemma3"],
            "vision_config": _VIT | {"image_size": 24, "vision_use_head": False},
            "mm_tokens_per_image": 9,
            "image_token_index": IMAGE_TOKEN,
        },
        _COLOURS | {"size": {"height": 24, "width": 24}, "image_seq_length": 9},
        (24, 24),
    ),
    "gemma4": Case(
        "gemma4v",
        _gemma4(CONFIGS["gemma4"] | _BOTH_WAYS, _GEMMA4_VIT | {"standardize": True}),
        _GEMMA4_PIXELS,
        (36, 48),
        12,
    ),
    "gemma4-small": Case(
        "gemma4v",
        _gemma4(
            CONFIGS["gemma4-small"]
            | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
            | {"num_kv_shared_layers": 0},
            _GEMMA4_VIT | {"num_hidden_layers": 1, "use_clipped_linears": True},
        ),
        _GEMMA4_PIXELS,
        (48, 24),
        12,
    ),
    "gemma4-unified": Case(
        "gemma4uv",
        CONFIGS["gemma4-unified"]
        | {"vision_config": {"patch_size": 4, "mm_embed_dim": 64, "mm_posemb_size": 70, "output_proj_dims": 64}}
        | {"image_token_id": IMAGE_TOKEN},
        _GEMMA4_PIXELS,
        (36, 48),
        12,
    ),
    "mistral3": Case(
        "pixtral",
        CONFIGS["mistral3"]
        | {"text_config": _MISTRAL, "vision_config": _PIXTRAL_VIT | {"hidden_act": "silu"}}
        | {"image_token_index": IMAGE_TOKEN},
        _PIXTRAL_PIXELS,
        (24, 40),
    ),
    "pixtral": Case(
        "pixtral",
        {
            "model_type": "llava",
            "text_config": _MISTRAL,
            "vision_config": _PIXTRAL_VIT | {"hidden_act": "gelu"},
            "vision_feature_layer": -1,
            "vision_feature_select_strategy": "full",
            "image_token_index": IMAGE_TOKEN,
        },
        _PIXTRAL_PIXELS,
        (20, 12),
        4,
    ),
}
