"""Granite 3 and 4, dense: Llama with factors on its embeddings, attention scores, residuals and logits."""

from dataclasses import replace

from llmsrv.graph import INPUT, Add, Graph, Ops, Scale
from llmsrv.models.checkpoint import Checkpoint, constant
from llmsrv.models.decoder import Decoder, with_logits_scaled
from llmsrv.models.rope import read_rope


def build(file: Checkpoint) -> Graph:
    model = Decoder(file)
    # GGUF has no key for going without rope, so the converter says it with this one.
    has_rope = file.settings.get("granite.rope.scaling.finetuned", bool, True)
    rope = read_rope(file, model.heads.size) if has_rope else None
    scale = file.positive_or_none("attention.scale", "attention_multiplier")
    residual = constant(file.positive_or_none("residual_scale", "residual_multiplier") or 1)
    embedding = constant(file.positive_or_none("embedding_scale", "embedding_multiplier") or 1)

    def layer(index: int) -> Ops:
        return (
            model.norm("x", INPUT, model.names(index, "attn_norm", "input_layernorm")),
            *model.permuted_qkv(index, rope),
            *model.attend(index, rope, scale=scale),
            model.project_out(index),
            Scale("o_scaled", "o", residual),
            Add("middle", INPUT, "o_scaled"),
            model.norm("y", "middle", model.names(index, "ffn_norm", "post_attention_layernorm")),
            *model.feed_forward(index),
            Scale("down_scaled", "down", residual),
            Add("output", "middle", "down_scaled"),
        )

    graph = with_logits_scaled(model.graph(layer), 1 / file.positive("logit_scale", "logits_scaling", 1))
    return replace(graph, embed=(*graph.embed, Scale("scaled", "embedded", embedding)))
