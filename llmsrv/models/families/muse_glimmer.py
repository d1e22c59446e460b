"""Muse Glimmer: gated attention, norms after each block, and rope only in the layers that have a sliding window."""

from dataclasses import replace

from llmsrv.graph import INPUT, Act, Graph, Norm, Ops
from llmsrv.models.checkpoint import Checkpoint, constant
from llmsrv.models.decoder import Decoder, with_logits_scaled
from llmsrv.models.rope import read_rope


class _MuseGlimmer(Decoder):
    norms_add_one = True  # but for the last one


def build(file: Checkpoint) -> Graph:
    model = _MuseGlimmer(file)
    heads, rope, window = model.heads, read_rope(file, model.heads.size), model.window()
    if file.is_gguf:
        sliding = has_rope = model.sliding(4)
    else:

        def usual(index: int) -> bool:
            return (model.layer_count - 1 - index) % 4 > 0

        sliding, has_rope = model.kinds(usual, "", "sliding_attention"), model.switches("layer_rope_theta", usual)
    post_epsilon = file.settings.positive("post_norm_eps", 1e-8)

    def head_norms(index: int) -> list[Norm]:
        if file.is_gguf:  # the converter makes their weights from the same factor
            return model.head_norms(index, heads.size)
        factors = {"q": file.settings.positive("qk_scale_factor"), "k": 1}
        return [Norm(f"{x}_normed", x, constant(*[factors[x]] * heads.size), model.epsilon) for x in "qk"]

    def layer(index: int) -> Ops:
        own, gate = rope if has_rope[index] else None, model.names(index, "attn_gate", "self_attn.gate_proj")
        attention_ops = (
            *model.permuted_qkv(index, own),
            file.linear("z", "x", gate, heads.widths[0], model.width),
            *head_norms(index),
            *model.attend(index, own, window if sliding[index] else None, inputs=("q_normed", "k_normed", "v")),
            Act("opened", "z", "attended", "sigmoid"),
            model.project_out(index, "opened"),
        )
        return model.sandwich(index, INPUT, attention_ops, model.feed_forward(index), post_epsilon)

    graph = model.graph(layer)
    graph = replace(
        graph,
        embed=(*graph.embed, Norm("normed", "embedded", constant(*[1] * model.width), model.epsilon)),
        head=(file.norm("x", INPUT, ("output_norm", "model.norm"), model.width, model.epsilon), graph.logits),
    )
    cap = file.positive_or_none("final_logit_softcapping", "final_logit_softcapping")
    return with_logits_scaled(graph, file.positive("logit_scale", "output_multiplier"), cap)
