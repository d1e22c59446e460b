"""Falcon 7B, 11B, 40B and 180B, whose attention and feed-forward block run side by side."""

from dataclasses import replace

import numpy as np

from llmsrv.graph import INPUT, Add, Graph, Ops, Rows
from llmsrv.models.checkpoint import Checkpoint, outputs_of
from llmsrv.models.decoder import Heads, LayerNormDecoder
from llmsrv.models.rope import read_rope


class _Falcon(LayerNormDecoder):
    layer_prefix = "h"

    def read_heads(self) -> Heads:
        heads, config = super().read_heads(), self.file.settings
        if config.get("new_decoder_architecture", bool, False):
            return replace(heads, kv_count=config.count("num_kv_heads", heads.count))
        return replace(heads, kv_count=1) if config.get("multi_query", bool, not self.file.is_gguf) else heads


def build(file: Checkpoint) -> Graph:
    model = _Falcon(file)
    file.expect("alibi", False)
    file.expect("parallel_attn", True)
    heads, width, rope = model.heads, model.width, read_rope(file, model.heads.size)

    def layer(index: int) -> Ops:
        fused = file.linear(
            "qkv", "x", model.names(index, "attn_qkv", "self_attention.query_key_value"), sum(heads.widths), width
        )
        if not file.is_gguf:  # each KV head follows its own queries
            groups = np.arange(fused.weight.rows, dtype=np.int32).reshape(heads.kv_count, -1, heads.size)
            fused = outputs_of(fused, "qkv", np.concatenate([groups[:, :-2], groups[:, -2], groups[:, -1]], axis=None))
        if file.has(own := model.names(index, "attn_norm_2", "ln_attn")):
            norms = [model.norm("x", INPUT, own), model.norm("y", INPUT, model.names(index, "attn_norm", "ln_mlp"))]
        else:
            norms = [model.norm("x", INPUT, model.names(index, "attn_norm", "input_layernorm"))]
        attention = model.attend(index, rope)
        return (
            *norms,
            *model.split(fused, heads.widths),
            *attention,
            file.linear("o", "attended", model.names(index, "attn_output", "self_attention.dense"), width, width),
            Add("middle", INPUT, "o"),
            *model.ungated(index, norms[-1].out, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
            Add("output", "middle", "down"),
        )

    table, logits = model.tables(("token_embd", "word_embeddings"))
    head = model.norm("x", INPUT, ("output_norm", "ln_f")), logits
    return Graph(width, (Rows("embedded", table),), tuple(map(layer, range(model.layer_count))), head)
