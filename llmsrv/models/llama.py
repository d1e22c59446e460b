"""Llama 2 and 3, Mistral and SmolLM2."""

from llmsrv.formats.files import quote
from llmsrv.graph import INPUT, Act, Add, Attention, AttentionCache, Graph, Layer, Linear, Rope, Rows
from llmsrv.models.checkpoint import Checkpoint, Names, reorder_outputs
from llmsrv.models.rope import halves_from_pairs, read_rotation

_EMBEDDING = ("token_embd", "model.embed_tokens")
_OUTPUT = ("output", "lm_head")
_MISTRAL_WINDOW = 4096  # what transformers assumes when config.json does not say


def build(file: Checkpoint) -> Graph:
    _refuse_variants(file)
    width = file.count("embedding_length", "hidden_size")
    ffn = file.count("feed_forward_length", "intermediate_size")
    heads = file.count("attention.head_count", "num_attention_heads")
    kv_heads = file.count("attention.head_count_kv", "num_key_value_heads", heads)
    head_size = file.count("attention.key_length", "head_dim", width // heads)
    epsilon = file.positive("attention.layer_norm_rms_epsilon", "rms_norm_eps", file.pick(None, 1e-6))
    if heads % kv_heads:
        raise file.unsupported(f"sharing {kv_heads} KV heads among {heads} heads")
    # The sizes are checked against a tensor before any table is made from them.
    file.weight(("blk.0.attn_q", "model.layers.0.self_attn.q_proj"), heads * head_size, width)
    rotation = read_rotation(file, head_size)
    cache = AttentionCache(kv_heads, head_size, rotation, _window(file))

    def layer(index: int) -> Layer:
        def names(gguf: str, hugging_face: str) -> Names:
            return f"blk.{index}.{gguf}", f"model.layers.{index}.{hugging_face}"

        def projection(name: str, count: int) -> Linear:
            return file.linear(name, "x", names(f"attn_{name}", f"self_attn.{name}_proj"), count * head_size, width)

        q, k, v = projection("q", heads), projection("k", kv_heads), projection("v", kv_heads)
        if file.is_gguf:
            q = reorder_outputs(q, halves_from_pairs(rotation, heads))
            k = reorder_outputs(k, halves_from_pairs(rotation, kv_heads))
        ops = (
            file.norm("x", INPUT, names("attn_norm", "input_layernorm"), width, epsilon),
            q,
            k,
            v,
            Rope("q_turned", "q", rotation),
            Rope("k_turned", "k", rotation),
            Attention("attended", "q_turned", "k_turned", "v", heads, head_size**-0.5),
            file.linear("o", "attended", names("attn_output", "self_attn.o_proj"), width, heads * head_size),
            Add("middle", INPUT, "o"),
            file.norm("y", "middle", names("ffn_norm", "post_attention_layernorm"), width, epsilon),
            file.linear("gate", "y", names("ffn_gate", "mlp.gate_proj"), ffn, width),
            file.linear("up", "y", names("ffn_up", "mlp.up_proj"), ffn, width),
            Act("gated", "gate", "up"),
            file.linear("down", "gated", names("ffn_down", "mlp.down_proj"), width, ffn),
            Add("output", "middle", "down"),
        )
        return Layer(ops, cache)

    # Tied embeddings are stored once, under either name.
    may_tie = file.is_gguf or file.settings.get("tie_word_embeddings", bool, False)
    table = file.weight(
        _OUTPUT if may_tie and file.has(_OUTPUT) and not file.has(_EMBEDDING) else _EMBEDDING, None, width
    )
    tied = may_tie and not file.has(_OUTPUT)
    head = (
        file.norm("x", INPUT, ("output_norm", "model.norm"), width, epsilon),
        Linear("logits", "x", table) if tied else file.linear("logits", "x", _OUTPUT, table.rows, width),
    )
    layers = tuple(map(layer, range(file.count("block_count", "num_hidden_layers"))))
    return Graph(width, (Rows("embedded", table),), layers, head)


def _refuse_variants(file: Checkpoint) -> None:
    if file.settings.get(file.key("expert_count", "num_local_experts"), int, 0):
        raise file.unsupported("a mixture of experts")
    activation = file.settings.get(file.key("hidden_activation", "hidden_act"), str, "silu")
    if activation not in ("silu", "swish"):
        raise file.unsupported(f"the activation {quote(activation)}")
    if len(set(file.settings.get("layer_types", list[str], []))) > 1:
        raise file.unsupported("a mix of layer_types")


def _window(file: Checkpoint) -> int | None:
    key = file.key("attention.sliding_window", "sliding_window")
    if not file.is_gguf and (
        file.family != "mistral" or "full_attention" in file.settings.get("layer_types", list, [])
    ):
        return None
    if key not in file.settings.values:
        return file.pick(None, _MISTRAL_WINDOW)
    return file.settings.count(key) if file.settings.values[key] else None
