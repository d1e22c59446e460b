"""Granite 3 and 4: Llama with factors on its embeddings, attention scores, residuals and logits.

Some have experts, with or without a shared FFN. In Granite 4 H, most layers have Mamba-2 in place of attention.
"""

from dataclasses import replace

from llmsrv.graph import INPUT, Act, Add, Affine, Expert, Graph, Ops, Scale
from llmsrv.models import experts
from llmsrv.models.checkpoint import Checkpoint, constant
from llmsrv.models.decoder import with_logits_scaled
from llmsrv.models.hybrid import HybridDecoder
from llmsrv.models.rope import read_rope

_IS_MAMBA = {"mamba": True, "linear_attention": True, "attention": False, "full_attention": False}


class _Granite(HybridDecoder):
    def has_rope(self) -> bool:
        file = self.file
        if file.family == "granitemoehybrid":
            return file.settings.optional("position_embedding_type", str) == "rope"
        # GGUF has no key for going without rope, so the converter says it with this one.
        return file.settings.get(file.key("rope.scaling.finetuned", ""), bool, True)

    def is_mamba(self, index: int) -> bool:
        if self.file.family != "granitemoehybrid":
            return self.is_zero_at(index, "attention.head_count_kv")
        key = "layers_block_type" if "layers_block_type" in self.file.settings else "layer_types"
        return self.layer_types(key, _IS_MAMBA)[index]

    def ffn_ops(self, index: int) -> Ops:
        file = self.file
        shared_size = file.count_or_zero("expert_shared_feed_forward_length", "shared_intermediate_size")
        if not experts.expert_count(self):
            return self.shared_ffn(index, shared_size) if shared_size and not file.is_gguf else self.feed_forward(index)
        router = "block_sparse_moe.router"
        scores = experts.router(self, index, router if file.has(self.names(index, "", router)) else f"{router}.layer")
        routed = scores, *experts.mixture(self, self.read_experts(index))
        if not shared_size:
            return routed
        return *routed, *self.shared_ffn(index, shared_size), Add("fed", "mixed", "down")

    def shared_ffn(self, index: int, size: int) -> Ops:
        file = self.file
        if file.is_gguf:
            return experts.shared_expert(self, index, "", size)
        both = file.linear("both", "y", self.names(index, "", "shared_mlp.input_linear"), 2 * size, self.width)
        return (
            *self.split(both, (size, size), ("gate", "up")),
            Act("gated", "gate", "up", self.activation),
            file.linear("down", "gated", self.names(index, "", "shared_mlp.output_linear"), self.width, size),
        )

    def read_experts(self, index: int) -> list[Expert]:
        file, width, count = self.file, self.width, experts.expert_count(self)
        size = file.count("feed_forward_length", "intermediate_size")
        names = [self.names(index, "", f"block_sparse_moe.{part}_linear") for part in ("input", "output")]
        if not file.has(names[0]):
            return experts.read_experts(self, index, "block_sparse_moe.experts", size)
        both, down = file.weight(names[0], count, 2 * size, width), file.weight(names[1], count, width, size)
        halves = [Affine(both.take(range(start, start + size))) for start in range(0, both.rows, size)]
        downs = [Affine(down.take(range(start, start + width))) for start in range(0, down.rows, width)]
        return list(map(Expert, halves[::2], halves[1::2], downs))


def build(file: Checkpoint) -> Graph:
    model = _Granite(file)
    rope = read_rope(file, model.heads.size) if model.has_rope() else None
    scale = file.positive_or_none("attention.scale", "attention_multiplier")
    residual = constant(file.positive_or_none("residual_scale", "residual_multiplier") or 1)
    embedding = constant(file.positive_or_none("embedding_scale", "embedding_multiplier") or 1)

    def attention(index: int) -> Ops:
        return *model.permuted_qkv(index, rope), *model.attend(index, rope, scale=scale), model.project_out(index)

    def layer(index: int) -> Ops:
        first_half = (
            model.norm("x", INPUT, model.names(index, "attn_norm", "input_layernorm")),
            *(model.mamba(index, "mamba") if model.is_mamba(index) else attention(index)),
            Scale("o_scaled", "o", residual),
            Add("middle", INPUT, "o_scaled"),
        )
        ffn_ops = model.ffn_ops(index)
        return (
            *first_half,
            model.norm("y", "middle", model.names(index, "ffn_norm", "post_attention_layernorm")),
            *ffn_ops,
            Scale("down_scaled", ffn_ops[-1].out, residual),
            Add("output", "middle", "down_scaled"),
        )

    graph = with_logits_scaled(model.graph(layer), 1 / file.positive("logit_scale", "logits_scaling", 1))
    return replace(graph, embed=(*graph.embed, Scale("scaled", "embedded", embedding)))
