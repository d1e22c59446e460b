"""Qwen2, Qwen2.5 and QwQ; Qwen3, which norms each head; Qwen3's mixtures of experts; and their VL models' decoders."""

from llmsrv.graph import Deepstack, Graph, Ops
from llmsrv.models import experts
from llmsrv.models.checkpoint import Checkpoint
from llmsrv.models.decoder import Decoder
from llmsrv.models.rope import read_rope, with_axes


def _deepstack_layers(file: Checkpoint) -> int:
    """Reads after how many of the first layers the tower has more to add to an image's rows."""
    if file.is_gguf:
        return file.count_or_zero("n_deepstack_layers", "")
    return len(file.settings.section("vision_config").get("deepstack_visual_indexes", list[int], [8, 16, 24]))


def build(file: Checkpoint) -> Graph:
    model = Decoder(file)
    rope = read_rope(file, model.heads.size)
    deepstack_layers = 0
    if file.family in ("qwen2vl", "qwen2_5_vl"):
        rope = with_axes(file, rope, [16, 24, 24], interleaved=False)
    elif "vl" in file.family:
        rope, deepstack_layers = with_axes(file, rope, [24, 20, 20], interleaved=True), _deepstack_layers(file)
    window = model.window(4096) if file.settings.get("use_sliding_window", bool, False) else None
    first_sliding = 0 if "moe" in file.family else file.settings.get("max_window_layers", int, 28)
    sliding = model.kinds(lambda index: index >= first_sliding, "attention.sliding_window_pattern", "sliding_attention")

    def feed_forward(index: int) -> Ops:
        if not file.has(model.names(index, "ffn_gate_inp", "mlp.gate")):
            return model.feed_forward(index)
        scores = experts.router(model, index, "mlp.gate")
        size = file.count("expert_feed_forward_length", "moe_intermediate_size")
        renormalized = file.settings.get("norm_topk_prob", bool, file.is_gguf)
        own = experts.read_experts(model, index, "mlp.experts", size, may_be_transposed=file.family == "qwen3_vl_moe")
        return scores, *experts.mixture(model, own, renormalized=renormalized)

    def layer(index: int) -> Ops:
        norms = [] if file.family.startswith("qwen2") else model.head_norms(index, model.heads.size)
        inputs = ("q_normed", "k_normed", "v") if norms else ("q", "k", "v")
        attention = model.attend(index, rope, window if sliding[index] else None, inputs=inputs)
        attention_ops = *model.qkv(index), *norms, *attention, model.project_out(index)
        ops = model.residuals(index, attention_ops, feed_forward(index))
        if index < deepstack_layers:
            return *ops, Deepstack("stacked", ops[-1].out, (index + 1) * model.width)
        return ops

    return model.graph(layer)
