"""EmbeddingGemma: Gemma 3 with attention in both directions, and two dense layers at its end."""

from llmsrv.graph import INPUT, Graph, Linear, Op, Ops, Rows, Scale
from llmsrv.models.checkpoint import Checkpoint, constant
from llmsrv.models.encoder import both_ways, encoder_graph
from llmsrv.models.families.gemma import Gemma
from llmsrv.models.rope import read_rope

_FIRST_DENSE, _SECOND_DENSE = ("dense_2", "dense_2"), ("dense_3", "dense_3")


def build(file: Checkpoint) -> Graph:
    model = Gemma(file)
    width, size = model.width, model.heads.size
    file.expect("attn_logit_softcapping")
    file.ignore(r"(output|lm_head)\.weight")
    far, near = read_rope(file, size), read_rope(file, size, local=True)
    window, sliding = file.count("attention.sliding_window", "sliding_window"), model.sliding(6)
    scale = file.settings.positive("query_pre_attn_scalar", size) ** -0.5

    def layer(index: int) -> Ops:
        rope, radius = (near, window // 2) if sliding[index] else (far, None)
        attention = both_ways(model.attend(index, rope, inputs=("q_normed", "k_normed", "v"), scale=scale), radius)
        attention_ops = *model.qkv(index), *model.head_norms(index, size), *attention, model.project_out(index)
        return model.sandwich(index, INPUT, attention_ops, model.feed_forward(index))

    table = file.weight(("token_embd", "model.embed_tokens"), None, width)
    embed = Rows("embedded", table), Scale("scaled", "embedded", constant(width**0.5))
    head: list[Op] = [model.norm("x", INPUT, ("output_norm", "model.norm"))]
    if file.has(_FIRST_DENSE):
        # They are meant to follow the pooling. Since they are linear, each token may as well go through them before.
        first = file.weight(_FIRST_DENSE, None, width)
        head.append(Linear("wide", "x", first, file.bias(_FIRST_DENSE, first.rows)))
        head.append(file.linear("narrow", "wide", _SECOND_DENSE, width, first.rows))
    else:
        file.warnings.add(
            "this model lacks EmbeddingGemma's dense layers, so its embeddings differ from the published model's; "
            "use a build that has them"
        )
    return encoder_graph(file, table, embed, tuple(map(layer, range(model.layer_count))), tuple(head))
