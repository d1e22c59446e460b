"""LFM2 and LFM2.5: most layers have a short convolution between two gates in place of attention. Some have experts."""

from llmsrv.graph import INPUT, Act, Add, Graph, Ops
from llmsrv.models import experts
from llmsrv.models.checkpoint import Checkpoint, Names
from llmsrv.models.hybrid import HybridDecoder
from llmsrv.models.rope import ScaledRope, read_rope

_FFN_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


class _Lfm2(HybridDecoder):
    last_norm = ("token_embd_norm", "model.embedding_norm")

    def read_epsilon(self) -> float:
        return self.file.positive("attention.layer_norm_rms_epsilon", "norm_eps")

    def attends(self, index: int) -> bool:
        settings = self.file.settings
        if self.file.is_gguf:
            return not self.is_zero_at(index, "attention.head_count_kv")
        if "layer_types" in settings:
            return self.layer_types("layer_types", {"conv": False, "full_attention": True})[index]
        return index in settings.get("full_attn_idxs", list[int], [index])

    def attention(self, index: int, rope: ScaledRope) -> Ops:
        file, size = self.file, self.heads.size
        norms = [
            self.norm(f"{x}_normed", x, self.names(index, f"attn_{x}_norm", f"self_attn.{x}_layernorm"), size)
            for x in "qk"
        ]
        names = self.names(index, "attn_output", "self_attn.out_proj")
        return (
            *self.qkv(index),
            *norms,
            *self.attend(index, rope, self.window() if file.is_gguf else None, inputs=("q_normed", "k_normed", "v")),
            file.linear("o", "attended", names, self.width, self.heads.widths[0]),
        )

    def short_convolution(self, index: int) -> Ops:
        file, width = self.file, self.width

        def names(part: str) -> Names:
            return self.names(index, f"shortconv.{part}", f"conv.{part}")

        return (
            *self.split(file.linear("bcu", "x", names("in_proj"), 3 * width, width), [width] * 3, "bcu"),
            Act("let_in", "b", "u", "identity"),
            self.convolution(index, "let_in", names("conv"), width, file.count("shortconv.l_cache", "conv_L_cache")),
            Act("let_out", "c", "convolved", "identity"),
            file.linear("o", "let_out", names("out_proj"), width, width),
        )

    def ffn_ops(self, index: int) -> Ops:
        file = self.file

        def names(part: str) -> Names:
            return self.names(index, f"ffn_{part}", f"feed_forward.{_FFN_NAMES[part]}")

        dense_layers = file.count_or_zero("leading_dense_block_count", "num_dense_layers")
        if not file.family.endswith("moe") or index < dense_layers:
            # config.json gives its size only as a formula, which the converter and transformers round differently.
            return self.gated(names, file.stored(names("up"), None, self.width).rows)
        file.expect("use_expert_bias", True)
        size = file.count("expert_feed_forward_length", "moe_intermediate_size")
        own = experts.read_experts(self, index, "feed_forward.experts", size)
        scores = experts.router(self, index, "feed_forward.gate")
        return scores, *experts.sigmoid_mixture(self, index, own, "feed_forward.expert_bias")


def build(file: Checkpoint) -> Graph:
    model = _Lfm2(file)
    rope = read_rope(file, model.heads.size)

    def layer(index: int) -> Ops:
        first_half = (
            model.norm("x", INPUT, model.names(index, "attn_norm", "operator_norm")),
            *(model.attention(index, rope) if model.attends(index) else model.short_convolution(index)),
            Add("middle", INPUT, "o"),
        )
        norm, ffn_ops = model.norm("y", "middle", model.names(index, "ffn_norm", "ffn_norm")), model.ffn_ops(index)
        return *first_half, norm, *ffn_ops, Add("output", "middle", ffn_ops[-1].out)

    return model.graph(layer)
