"""Phi-3, Phi-3.5-mini and Phi-4: Llama with fused matrices, and often LongRoPE."""

from llmsrv.graph import Act, Graph, Ops
from llmsrv.models.checkpoint import Checkpoint
from llmsrv.models.decoder import Decoder
from llmsrv.models.rope import read_rope


def build(file: Checkpoint) -> Graph:
    model = Decoder(file)
    rope = read_rope(file, model.heads.size)
    size = file.count("feed_forward_length", "intermediate_size")

    def layer(index: int) -> Ops:
        attention = model.attend(index, rope, model.window())
        both = file.linear("both", "y", model.names(index, "ffn_up", "mlp.gate_up_proj"), 2 * size, model.width)
        ffn_ops: Ops = (
            *model.split(both, (size, size), ("gate", "up")),
            Act("gated", "gate", "up", model.activation),
            file.linear("down", "gated", model.names(index, "ffn_down", "mlp.down_proj"), model.width, size),
        )
        return model.residuals(index, (*model.qkv(index), *attention, model.project_out(index)), ffn_ops)

    return model.graph(layer)
