"""Gemma; Gemma 2, with windows, caps and norms after each block; and Gemma 3, with norms of each head."""

from collections.abc import Callable
from dataclasses import replace

from llmsrv.graph import INPUT, Activation, Graph, Ops, Scale
from llmsrv.models.checkpoint import Checkpoint, constant
from llmsrv.models.decoder import Decoder
from llmsrv.models.rope import read_rope

# GGUF does not say that the 27B models scale queries by width / heads, so they are known by their depth.
_LARGEST = {"gemma2": 46, "gemma3": 62}


class Gemma(Decoder):
    usual_activation = "gelu_tanh"
    norms_add_one = True

    def read_activation(self) -> Activation:
        activation = super().read_activation()
        return "gelu_tanh" if activation == "gelu" else activation  # which the first configs meant

    def graph(self, layer: Callable[[int], Ops]) -> Graph:
        file, graph = self.file, super().graph(layer)
        file.expect("use_bidirectional_attention", False, "vision")
        cap = file.positive_or_none("final_logit_softcapping", "final_logit_softcapping")
        return replace(
            graph,
            embed=(*graph.embed, Scale("scaled", "embedded", constant(self.width**0.5))),
            head=(*graph.head[:-1], replace(graph.logits, cap=cap)),
        )


def build_first(file: Checkpoint) -> Graph:
    model = Gemma(file)
    rope = read_rope(file, model.heads.size)

    def layer(index: int) -> Ops:
        attention = model.attend(index, rope)
        attention_ops = *model.qkv(index), *attention, model.project_out(index)
        return model.residuals(index, attention_ops, model.feed_forward(index))

    return model.graph(layer)


def build(file: Checkpoint) -> Graph:
    model, is_third = Gemma(file), file.family != "gemma2"
    heads = model.heads
    far = read_rope(file, heads.size)
    near = read_rope(file, heads.size, local=True) if is_third else far
    has_window = not is_third or bool(file.count_or_zero("attention.sliding_window", "sliding_window"))
    window, sliding = model.window(None if is_third else 4096), model.sliding(6 if is_third else 2)
    usual_divisor = model.width // heads.count if _LARGEST.get(file.family) == model.layer_count else heads.size
    scale = file.settings.positive("query_pre_attn_scalar", usual_divisor) ** -0.5
    cap = None if is_third else file.positive_or_none("attn_logit_softcapping", "attn_logit_softcapping")

    def layer(index: int) -> Ops:
        norms = model.head_norms(index, heads.size) if is_third else []
        inputs = ("q_normed", "k_normed", "v") if norms else ("q", "k", "v")
        rope, seen = (near, window) if sliding[index] and has_window else (far, None)
        attention = model.attend(index, rope, seen, inputs=inputs, scale=scale, cap=cap, images_both_ways=is_third)
        attention_ops = *model.qkv(index), *norms, *attention, model.project_out(index)
        return model.sandwich(index, INPUT, attention_ops, model.feed_forward(index))

    return model.graph(layer)
