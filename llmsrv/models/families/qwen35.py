"""Qwen3.5, dense or with experts: most layers are gated delta nets, and the rest have gated attention."""

from dataclasses import replace

import numpy as np

from llmsrv.graph import (
    Act,
    Add,
    CausalConv,
    DeltaHeads,
    DeltaScan,
    Graph,
    Linear,
    Ops,
    StateCache,
)
from llmsrv.models import experts
from llmsrv.models.checkpoint import Checkpoint, Names, outputs_of, reworked
from llmsrv.models.decoder import Decoder
from llmsrv.models.rope import ScaledRope, read_rope


class _Qwen35(Decoder):
    norms_add_one = True

    def attention(self, index: int, rope: ScaledRope) -> Ops:
        heads = self.heads
        both, k, v = self.qkv(index, (2 * heads.widths[0], *heads.widths[1:]))
        queries, gates = np.arange(both.weight.rows, dtype=np.int32).reshape(heads.count, 2, -1).swapaxes(0, 1)
        attention = self.attend(index, rope, inputs=("q_normed", "k_normed", "v"))
        attention_ops = (
            outputs_of(both, "q", queries.ravel()),
            outputs_of(both, "z", gates.ravel()),
            k,
            v,
            *self.head_norms(index, heads.size),
            *attention,
            Act("opened", "z", "attended", "sigmoid"),
            self.project_out(index, "opened"),
        )
        return self.residuals(index, attention_ops, self.ffn_ops(index), "post_attention_norm")

    def delta_net(self, index: int) -> Ops:
        def names(gguf: str, hugging_face: str) -> Names:
            return self.names(index, gguf, f"linear_attn.{hugging_face}")

        file, width = self.file, self.width
        heads = file.count("ssm.time_step_rank", "linear_num_value_heads")
        shape = DeltaHeads(
            key_heads=file.count("ssm.group_count", "linear_num_key_heads"),
            value_heads=heads,
            key_size=file.count("ssm.state_size", "linear_key_head_dim"),
            value_size=file.count("ssm.inner_size", "linear_value_head_dim") // file.pick(heads, 1),
        )
        taps = file.count("ssm.conv_kernel", "linear_conv_kernel_dim")
        if heads % shape.key_heads:
            raise file.unsupported(f"sharing {shape.key_heads} key heads among {heads} value heads")
        kernel = file.floats(names("ssm_conv1d", "conv1d"), shape.channels, *file.pick((), (1,)), taps)
        rates = file.vector(names("ssm_a", "A_log"), heads, part="")
        attention_ops = (
            file.linear("qkv", "x", names("attn_qkv", "in_proj_qkv"), shape.channels, width),
            file.linear("z", "x", names("attn_gate", "in_proj_z"), heads * shape.value_size, width),
            file.linear("alpha", "x", names("ssm_alpha", "in_proj_a"), heads, width),
            file.linear("beta", "x", names("ssm_beta", "in_proj_b"), heads, width),
            CausalConv(
                *("convolved", "qkv"),
                cache=StateCache(f"conv.{index}", (taps - 1) * shape.channels),
                weight=reworked(kernel, taps * shape.channels, lambda values: values.T),
                taps=taps,
            ),
            Act("activated", "convolved", None, "silu"),
            DeltaScan(
                *("recalled", "activated", "alpha", "beta"),
                cache=StateCache(f"scan.{index}", shape.floats),
                heads=shape,
                rates=rates if file.is_gguf else reworked(rates, heads, lambda logs: -np.exp(logs)),
                alpha_bias=file.vector(names("ssm_dt.bias", "dt_bias"), heads, part=""),
                epsilon=file.pick(self.epsilon, 1e-6),
                tiled=file.is_gguf,
            ),
            file.norm("normed", "recalled", names("ssm_norm", "norm"), shape.value_size, self.epsilon),
            Act("opened", "z", "normed"),
            file.linear("o", "opened", names("ssm_out", "out_proj"), width, heads * shape.value_size),
        )
        return self.residuals(index, attention_ops, self.ffn_ops(index), "post_attention_norm")

    def ffn_ops(self, index: int) -> Ops:
        file = self.file
        if not experts.expert_count(self):
            return self.feed_forward(index)
        names = self.names(index, "ffn_gate_inp_shexp", "mlp.shared_expert_gate")
        shape = (self.width,) if file.is_vector(names) else (1, self.width)  # older converters drop the 1
        opener = replace(file.floats(names, *shape), shape=(1, self.width))
        size = file.count("expert_feed_forward_length", "moe_intermediate_size")
        shared = file.count("expert_shared_feed_forward_length", "shared_expert_intermediate_size")
        return (
            experts.router(self, index, "mlp.gate"),
            Linear("opener", "y", opener),
            *self.gated(lambda part: self.names(index, f"ffn_{part}_shexp", f"mlp.shared_expert.{part}_proj"), shared),
            *experts.mixture(self, experts.read_experts(self, index, "mlp.experts", size)),
            Act("shared", "opener", "down", "sigmoid"),
            Add("fed", "mixed", "shared"),
        )


def build(file: Checkpoint) -> Graph:
    model = _Qwen35(file)
    model.leave_out_mtp_layers()
    period = file.count("full_attention_interval", "full_attention_interval", 4)
    recurrent = model.kinds(lambda index: (index + 1) % period > 0, "attention.recurrent_layers", "linear_attention")
    rope = read_rope(file, model.heads.size)  # for text, its three axes of position are one
    return model.graph(lambda index: model.delta_net(index) if recurrent[index] else model.attention(index, rope))
