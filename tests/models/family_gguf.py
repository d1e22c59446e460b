"""The same tiny models as GGUF files. Names come from the gguf package, and llama.cpp vouches for the layouts."""

import math
import re

import gguf
import numpy as np

from tests import tiny
from tests.models.family_tensors import feed_size, heads_of, random_tensors

_ARCHITECTURES = {
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "nomic_bert": "nomic-bert",
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.sliding_window": "sliding_window",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def write_file(path, config, weight_type="F32", *, merge_experts=True, metadata=None, tensors=None):
    family = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}.get(family, gguf.MODEL_ARCH.LLAMA)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    stored, renamed = _laid_out(config, family), dict(_rope_tables(config))
    for name, values in (_merged(stored) if merge_experts else stored).items():
        if found := re.search(r"layers\.(\d+).*experts\.(\d+)\.(w\d)", name):
            renamed[f"blk.{found[1]}.ffn_{ {'w1': 'gate', 'w2': 'down', 'w3': 'up'}[found[3]] }.{found[2]}.weight"] = (
                values
            )
        else:
            renamed[name if name.startswith("blk.") else names.get_name(name, (".weight", ".bias"))] = values
    own = {f"{family}.{key}": value for key, value in _settings(config, family).items()}
    own |= {"general.architecture": family, "tokenizer.ggml.token_type_count": 2} | tiny.tokenizer_metadata(tiny.Tiny())

    def encode(name, values):
        small = values.ndim == 1 or re.search(r"bias|gate_inp|conv1d|position|types", name)
        kind = gguf.GGMLQuantizationType["F32" if small else weight_type]
        return kind, gguf.quantize(np.ascontiguousarray(values, np.float32), kind)

    encoded = {name: encode(name, values) for name, values in (renamed | (tensors or {})).items()}
    return tiny.save_gguf(path, own | (metadata or {}), encoded)


def _settings(config, family):
    layers = range(config["num_hidden_layers"])
    _, kv_heads, sizes = zip(*(heads_of(config, index) for index in layers), strict=True)
    feeds, scaling = [feed_size(config, index) for index in layers], config.get("rope_scaling", {})
    settings = {key: config[name] for key, names in _KEYS.items() for name in names.split() if name in config} | {
        "attention.head_count_kv": list(kv_heads) if len(set(kv_heads)) > 1 else kv_heads[0],
        "feed_forward_length": feeds if len(set(feeds)) > 1 else feeds[0],
        "attention.key_length": sizes[-1],
        "attention.value_length": sizes[-1],
        "rope.dimension_count": int(sizes[-1] * config.get("partial_rotary_factor", 1)),
    }
    if scaling.get("rope_type") in ("linear", "yarn"):
        settings["rope.scaling.type"], settings["rope.scaling.factor"] = scaling["rope_type"], scaling["factor"]
    if original := (config | scaling).get("original_max_position_embeddings"):
        settings["rope.scaling.original_context_length"] = original
    if "long_factor" in scaling:
        stretch = config["max_position_embeddings"] / original
        settings["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(stretch, original))
    if family == "gpt-oss":
        settings["expert_feed_forward_length"] = config["intermediate_size"]
    if family.endswith("bert"):
        settings["attention.causal"] = False
    if family.startswith("qwen35"):
        settings["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        settings["rope.dimension_count"] = sizes[0] // 4
        settings["rope.dimension_sections"] = [*config["rope_parameters"]["mrope_section"], 0]
    if family == "gemma4":
        settings["attention.sliding_window_pattern"] = [kind != "full_attention" for kind in config["layer_types"]]
        settings["rope.freq_base"] = config["rope_parameters"]["full_attention"]["rope_theta"]
        settings["rope.freq_base_swa"] = config["rope_parameters"]["sliding_attention"]["rope_theta"]
        settings |= dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), sizes[0]
        )
    return settings


def _rope_tables(config):
    scaling = config.get("rope_scaling", {})
    if "long_factor" in scaling:
        yield from ((f"rope_factors_{kind}.weight", np.array(scaling[f"{kind}_factor"])) for kind in ("long", "short"))
    if scaling.get("rope_type") == "llama3":
        yield "rope_freqs.weight", tiny.llama3_divisors(scaling, config["rope_theta"], heads_of(config, 0)[2])
    if pairs := config.get("global_head_dim", 0) // 2:
        yield "rope_freqs.weight", np.where(np.arange(pairs) < pairs // 4, 1, 1e30)


def _laid_out(config, family):
    found = {}
    for name, values in random_tensors(config).items():
        name = re.sub(r"(layer_scalar|sinks|experts\.\w+_proj)$", r"\1.weight", name).replace(
            "_proj_bias", "_proj.bias"
        )
        if name.endswith("norm.weight") and family.startswith(("gemma", "qwen35")) and family != "gemma4":
            values = values + ("linear_attn" not in name)
        if family == "llama" and re.search(r"[qk]_proj", name):
            values = tiny.paired(values, heads_of(config, 0)[2])
        if ".c_" in name or (family == "gpt-oss" and "experts" in name and name.endswith("weight")):
            values = values.swapaxes(-1, -2) if values.ndim > 1 else values
        if "query_key_value" in name:
            _, kv_heads, size = heads_of(config, 0)
            groups = values.reshape(kv_heads, -1, size * values.shape[1])
            values = np.concatenate([groups[:, :-2], groups[:, -2], groups[:, -1]], axis=None).reshape(values.shape)
        if "linear_attn" in name:
            name, values = _delta_net(config, name, values)
        if layer := re.search(r"(\d+)\.router\.(per_expert_)?scale", name):
            name = f"blk.{layer[1]}.{'ffn_down_exps' if layer[2] else 'ffn_gate_inp'}.scale"
        if "experts.gate_up" in name and family != "gemma4":
            halves = (values[:, ::2], values[:, 1::2]) if family == "gpt-oss" else np.split(values, 2, axis=1)
            found |= {name.replace("gate_up", part): half for part, half in zip(("gate", "up"), halves, strict=True)}
        elif not name.startswith("pooler"):
            found[name] = values[0] if "shared_expert_gate" in name else values
    return found


def _delta_net(config, name, values):
    """Value heads go from runs of one key head to taking turns."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def tiled(part):
        return part.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).reshape(part.shape)

    if "qkv" in name or "conv1d" in name:
        start = 2 * key_heads * config["linear_key_head_dim"]
        return name, np.concatenate([values[:start], tiled(values[start:])]).reshape(len(values), -1)
    if "out_proj" in name:
        return name, tiled(values.T).T
    values = values if "norm" in name else tiled(values)
    return name.replace("dt_bias", "dt_proj.bias"), -np.exp(values) if "A_log" in name else values


def _merged(tensors):
    stacks = {}
    for name, values in tensors.items():
        merged = re.sub(r"experts\.\d+\.", "experts.", name)
        merged = re.sub(r"model\.(.*)block_sparse_moe\.experts", r"\1feed_forward.experts", merged)  # as the map has it
        stacks.setdefault(merged, []).append(values)
    return {name: np.stack(parts) if len(parts) > 1 else parts[0] for name, parts in stacks.items()}
