"""Laguna: attention with a softplus gate and a number of heads for each layer, and experts chosen by sigmoid."""

from dataclasses import replace

from llmsrv.graph import Act, Add, Graph, Linear, Ops
from llmsrv.models import experts
from llmsrv.models.checkpoint import Checkpoint
from llmsrv.models.decoder import Decoder, Heads
from llmsrv.models.rope import ScaledRope, read_rope


class _Laguna(Decoder):
    def read_heads(self) -> Heads:
        return self.heads_at(0)

    def heads_at(self, index: int) -> Heads:
        file = self.file
        listed = "num_attention_heads_per_layer"
        count = file.count_at(
            index, "attention.head_count", listed if listed in file.settings else "num_attention_heads"
        )
        kv_count = file.count_at(index, "attention.head_count_kv", "num_key_value_heads")
        if count % kv_count:
            raise file.unsupported(f"sharing {kv_count} KV heads among {count} heads")
        return Heads(count, kv_count, file.count("attention.key_length", "head_dim"))

    def gate(self, index: int, heads: Heads) -> Linear:
        """Reads the Linear that gives "z", with an output for each head or else for each of their dimensions."""
        names = self.names(index, "attn_gate", "self_attn.g_proj")
        is_per_head = self.file.stored(names, None, self.width).rows == heads.count
        return self.file.linear("z", "x", names, heads.count if is_per_head else heads.widths[0], self.width)

    def attention(self, index: int, rope: ScaledRope, window: int | None) -> Ops:
        heads = self.heads_at(index)
        return (
            *self.qkv(index, heads.widths),
            self.gate(index, heads),
            *self.head_norms(index, heads.size),
            *self.attend(index, rope, window, inputs=("q_normed", "k_normed", "v"), heads=heads),
            Act("opened", "z", "attended", "softplus"),
            self.project_out(index, "opened", heads),
        )

    def ffn_ops(self, index: int) -> Ops:
        file = self.file
        if not file.has(self.names(index, "ffn_gate_inp", "mlp.gate")):
            return self.feed_forward(index)
        size = file.count("expert_feed_forward_length", "moe_intermediate_size")
        shared_size = file.count("expert_shared_feed_forward_length", "shared_expert_intermediate_size")
        own = experts.read_experts(self, index, "mlp.experts", size)
        cap = file.positive_or_none("", "moe_router_logit_softcapping")
        return (
            replace(experts.router(self, index, "mlp.gate"), cap=cap),
            *experts.sigmoid_mixture(self, index, own, "mlp.experts.e_score_correction_bias"),
            *experts.shared_expert(self, index, "mlp.shared_expert", shared_size),
            Add("fed", "mixed", "down"),
        )


def build(file: Checkpoint) -> Graph:
    model = _Laguna(file)
    file.expect("moe_apply_router_weight_on_input", False)
    # GGUF does not list the layers that have a window. If any do, they are all but the first of every four.
    has_windows = file.is_gguf and bool(file.count_or_zero("attention.sliding_window", ""))
    sliding = model.kinds(
        lambda index: has_windows and index % 4 > 0, "attention.sliding_window_pattern", "sliding_attention"
    )
    far = read_rope(file, model.heads.size)
    near = read_rope(file, model.heads.size, local=True) if any(sliding) else far

    def layer(index: int) -> Ops:
        rope, window = (near, model.window()) if sliding[index] else (far, None)
        return model.residuals(index, model.attention(index, rope, window), model.ffn_ops(index))

    return model.graph(layer)
