"""MiniMax M2: experts that are chosen by sigmoid, and one norm over all heads of the queries, and of the keys."""

from llmsrv.graph import Graph, Ops
from llmsrv.models import experts
from llmsrv.models.checkpoint import Checkpoint
from llmsrv.models.decoder import Decoder
from llmsrv.models.rope import read_rope


def build(file: Checkpoint) -> Graph:
    model = Decoder(file)
    rope = read_rope(file, model.heads.size)
    size = file.count("expert_feed_forward_length", "intermediate_size")
    q_width, k_width, _ = model.heads.widths

    def layer(index: int) -> Ops:
        attention_ops = (
            *model.qkv(index),
            *model.head_norms(index, q_width, "q"),
            *model.head_norms(index, k_width, "k"),
            *model.attend(index, rope, inputs=("q_normed", "k_normed", "v")),
            model.project_out(index),
        )
        module = "mlp" if file.has(model.names(index, "", "mlp.gate")) else "block_sparse_moe"
        own = experts.read_experts(model, index, f"{module}.experts", size)
        ffn_ops = (
            experts.router(model, index, f"{module}.gate"),
            *experts.sigmoid_mixture(model, index, own, f"{module}.e_score_correction_bias"),
        )
        return model.residuals(index, attention_ops, ffn_ops)

    return model.graph(layer)
