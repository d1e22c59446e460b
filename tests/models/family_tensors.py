"""Random tensors for a config.json, named and laid out as each family's published files are."""

import numpy as np

from tests import tiny


def write_folder(folder, config, weight_type="F32", tensors=None):
    return tiny.save_folder(folder, config, tensors or random_tensors(config), tiny.Tiny(weight_type=weight_type))


def random_tensors(config):
    """Norms, biases and scales are random too, so that a wrong wiring shows."""
    random = np.random.RandomState(7)  # its stream is frozen, so golden outputs outlive NumPy versions
    centred = config["model_type"].startswith("qwen3_5") or config["model_type"] in ("gemma", "gemma2", "gemma3_text")

    def values(name, shape):
        normal = random.standard_normal(shape).astype(np.float32)
        if name.endswith(("bias", "sinks", "A_log")):
            return normal * (0.3 if name.endswith("bias") else 1)
        if len(shape) == 1:
            return normal * 0.3 + (not centred or "linear_attn" in name)
        is_transposed = ".c_" in name or (config["model_type"] == "gpt_oss" and "experts" in name)
        loud = 4 if config["model_type"] == "gpt_oss" and "gate_up" in name else 1  # so that its clamp matters
        return normal * (0.25 if "embed" in name or "wte" in name else loud * shape[-1 - is_transposed] ** -0.5)

    return {name: values(name, shape) for name, shape in _SHAPES.get(config["model_type"], _decoder)(config)}


def _linear(name, outputs, inputs, bias=False):
    return [(f"{name}.weight", (outputs, inputs)), *[(f"{name}.bias", (outputs,))] * bias]


def _norms(prefix, names, size, bias=False):
    return [(f"{prefix}{name}.{part}", (size,)) for name in names.split() for part in ("weight", "bias")[: 1 + bias]]


def _gated(prefix, size, width, names=("gate_proj", "up_proj", "down_proj")):
    gate, up, down = (f"{prefix}.{name}" for name in names)
    return _linear(gate, size, width) + _linear(up, size, width) + _linear(down, width, size)


def _is_borrower(config, index):
    return index >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)


def heads_of(config, index):
    """How many there are, how many KV heads, and their size."""
    heads = config["num_attention_heads"]
    kv_heads, size = config.get("num_key_value_heads", heads), config.get("head_dim", config["hidden_size"] // heads)
    if "global_head_dim" in config and config["layer_types"][index] == "full_attention":
        return heads, config.get("num_global_key_value_heads", kv_heads), config["global_head_dim"]
    if config["model_type"] == "falcon":
        return heads, config.get("num_kv_heads", 1), size
    return heads, kv_heads, size


def feed_size(config, index):
    usual = config.get("intermediate_size", 4 * config["hidden_size"])
    return usual * (1 + (config.get("use_double_wide_mlp", False) and _is_borrower(config, index)))


def _attention(config, prefix, index):
    kind, width = config["model_type"], config["hidden_size"]
    heads, kv_heads, size = heads_of(config, index)
    yield from _linear(f"{prefix}.o_proj", width, heads * size, kind == "gpt_oss")
    if kind == "phi3":
        yield from _linear(f"{prefix}.qkv_proj", (heads + 2 * kv_heads) * size, width)
        return
    own = "q" if _is_borrower(config, index) else "qk" if config.get("attention_k_eq_v") and size > 32 else "qkv"
    for name in own:
        count = kv_heads if name != "q" else heads * (1 + kind.startswith("qwen3_5"))
        yield from _linear(f"{prefix}.{name}_proj", count * size, width, kind in ("qwen2", "gpt_oss"))
        if name != "v" and kind.startswith(("qwen3", "gemma3", "gemma4")):
            yield f"{prefix}.{name}_norm.weight", (size,)
    if kind == "gpt_oss":
        yield f"{prefix}.sinks", (heads,)


def _delta_net(config, prefix):
    width, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    for name, outputs in (("qkv", channels), ("z", heads * size), ("a", heads), ("b", heads)):
        yield from _linear(f"{prefix}.in_proj_{name}", outputs, width)
    yield from _linear(f"{prefix}.out_proj", width, heads * size)
    yield f"{prefix}.conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"])
    yield from ((f"{prefix}.A_log", (heads,)), (f"{prefix}.dt_bias", (heads,)), (f"{prefix}.norm.weight", (size,)))


def _feed_forward(config, prefix, index):
    kind, width, size = config["model_type"], config["hidden_size"], feed_size(config, index)
    count, narrow = config.get("num_experts", config.get("num_local_experts")), config.get("moe_intermediate_size")
    if kind == "mixtral":
        yield from _linear(f"{prefix}.block_sparse_moe.gate", count, width)
        for expert in range(count):
            yield from _gated(f"{prefix}.block_sparse_moe.experts.{expert}", size, width, ("w1", "w3", "w2"))
    elif kind == "qwen3_moe" and index not in config.get("mlp_only_layers", ()):
        yield from _linear(f"{prefix}.mlp.gate", count, width)
        for expert in range(count):
            yield from _gated(f"{prefix}.mlp.experts.{expert}", narrow, width)
    elif kind == "gpt_oss":
        yield from _linear(f"{prefix}.mlp.router", count, width, True)
        for name, inputs, outputs in (("gate_up", width, 2 * size), ("down", size, width)):
            yield f"{prefix}.mlp.experts.{name}_proj", (count, inputs, outputs)
            yield f"{prefix}.mlp.experts.{name}_proj_bias", (count, outputs)
    elif kind == "qwen3_5_moe_text":
        yield from _linear(f"{prefix}.mlp.gate", count, width) + _linear(f"{prefix}.mlp.shared_expert_gate", 1, width)
        yield from _gated(f"{prefix}.mlp.shared_expert", config["shared_expert_intermediate_size"], width)
        yield from _stacked(f"{prefix}.mlp.experts", count, narrow, width)
    elif kind == "phi3":
        yield from _linear(f"{prefix}.mlp.gate_up_proj", 2 * size, width) + _linear(
            f"{prefix}.mlp.down_proj", width, size
        )
    else:
        yield from _gated(f"{prefix}.mlp", size, width)
    if config.get("enable_moe_block"):
        yield from _stacked(f"{prefix}.experts", count, narrow, width) + _linear(f"{prefix}.router.proj", count, width)
        yield from ((f"{prefix}.router.scale", (width,)), (f"{prefix}.router.per_expert_scale", (count,)))
        more = "post_feedforward_layernorm_1 post_feedforward_layernorm_2 pre_feedforward_layernorm_2"
        yield from _norms(f"{prefix}.", more, width)


def _stacked(prefix, count, size, width):
    return [(f"{prefix}.gate_up_proj", (count, 2 * size, width)), (f"{prefix}.down_proj", (count, width, size))]


def _decoder(config):
    kind, width, layers = config["model_type"], config["hidden_size"], config["num_hidden_layers"]
    own = config.get("hidden_size_per_layer_input")
    yield from _linear("model.embed_tokens", config["vocab_size"], width) + _norms("model.", "norm", width)
    if not config.get("tie_word_embeddings"):
        yield from _linear("lm_head", config["vocab_size"], width)
    if own:
        yield from _linear("model.embed_tokens_per_layer", config["vocab_size"], layers * own)
        yield from _linear("model.per_layer_model_projection", layers * own, width)
        yield from _norms("model.", "per_layer_projection_norm", own)
    for index in range(layers):
        prefix = f"model.layers.{index}"
        yield from _norms(f"{prefix}.", "input_layernorm post_attention_layernorm", width)
        if kind.startswith("qwen3_5") and (index + 1) % 4:
            yield from _delta_net(config, f"{prefix}.linear_attn")
        else:
            yield from _attention(config, f"{prefix}.self_attn", index)
        yield from _feed_forward(config, prefix, index)
        if kind.startswith(("gemma2", "gemma3", "gemma4")):
            yield from _norms(f"{prefix}.", "pre_feedforward_layernorm post_feedforward_layernorm", width)
        if kind == "gemma4_text":
            yield f"{prefix}.layer_scalar", (1,)
        if own:
            yield from _linear(f"{prefix}.per_layer_input_gate", own, width)
            yield from _linear(f"{prefix}.per_layer_projection", width, own)
            yield from _norms(f"{prefix}.", "post_per_layer_input_norm", width)


def _falcon(config):
    width, (heads, kv_heads, size) = config["hidden_size"], heads_of(config, 0)
    yield from _linear("transformer.word_embeddings", config["vocab_size"], width) + _norms(
        "transformer.", "ln_f", width, True
    )
    for index in range(config["num_hidden_layers"]):
        prefix = f"transformer.h.{index}."
        yield from _norms(prefix, "ln_attn ln_mlp" if kv_heads > 1 else "input_layernorm", width, True)
        yield from _linear(f"{prefix}self_attention.query_key_value", (heads + 2 * kv_heads) * size, width)
        yield from _linear(f"{prefix}self_attention.dense", width, width)
        yield from _linear(f"{prefix}mlp.dense_h_to_4h", 4 * width, width) + _linear(
            f"{prefix}mlp.dense_4h_to_h", width, 4 * width
        )


def _gpt2(config):
    width = config["hidden_size"]
    yield from _linear("wte", config["vocab_size"], width) + _linear("wpe", config["max_position_embeddings"], width)
    yield from _norms("", "ln_f", width, True)
    for index in range(config["num_hidden_layers"]):
        yield from _norms(f"h.{index}.", "ln_1 ln_2", width, True)
        for name, inputs, outputs in (
            ("attn.c_attn", 1, 3),
            ("attn.c_proj", 1, 1),
            ("mlp.c_fc", 1, 4),
            ("mlp.c_proj", 4, 1),
        ):
            yield f"h.{index}.{name}.weight", (inputs * width, outputs * width)
            yield f"h.{index}.{name}.bias", (outputs * width,)


def _bert(config):
    width, size = config["hidden_size"], config["intermediate_size"]
    for name, rows in (
        ("word", config["vocab_size"]),
        ("position", config["max_position_embeddings"]),
        ("token_type", 2),
    ):
        yield from _linear(f"embeddings.{name}_embeddings", rows, width)
    yield from _norms("embeddings.", "LayerNorm", width, True) + _linear("pooler.dense", width, width, True)
    for index in range(config["num_hidden_layers"]):
        prefix = f"encoder.layer.{index}."
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            yield from _linear(f"{prefix}attention.{name}", width, width, True)
        yield from _linear(f"{prefix}intermediate.dense", size, width, True) + _linear(
            f"{prefix}output.dense", width, size, True
        )
        yield from _norms(prefix, "attention.output.LayerNorm output.LayerNorm", width, True)


def _nomic(config):
    width = config["hidden_size"]
    yield from _linear("embeddings.word_embeddings", config["vocab_size"], width)
    yield from _linear("embeddings.token_type_embeddings", 2, width) + _norms("", "emb_ln", width, True)
    for index in range(config["num_hidden_layers"]):
        prefix = f"encoder.layers.{index}"
        yield from _linear(f"{prefix}.attn.Wqkv", 3 * width, width) + _linear(f"{prefix}.attn.out_proj", width, width)
        yield from _gated(f"{prefix}.mlp", config["intermediate_size"], width, ("fc12", "fc11", "fc2"))
        yield from _norms(f"{prefix}.", "norm1 norm2", width, True)


_SHAPES = {"falcon": _falcon, "gpt2": _gpt2, "bert": _bert, "nomic_bert": _nomic}
