"""ModernBERT: an encoder with rope, norms before each block, and a window on both sides in most layers."""

from llmsrv.graph import INPUT, Act, Add, Graph, Norm, Ops, Rows
from llmsrv.models.checkpoint import Checkpoint, Names
from llmsrv.models.decoder import LayerNormDecoder
from llmsrv.models.encoder import both_ways, encoder_graph
from llmsrv.models.rope import read_rope


class _ModernBert(LayerNormDecoder):
    def read_epsilon(self) -> float:
        return self.file.positive("attention.layer_norm_epsilon", "norm_eps")

    def norm(self, out: str, x: str, names: Names, size: int | None = None) -> Norm:
        weight, bias = self.file.vector(names, self.width), self.file.bias(names, self.width)
        return Norm(out, x, weight, self.epsilon, centred=True, bias=bias)

    def sliding(self, period: int) -> list[bool]:
        """Says for each layer whether it has a window. By default, all but the first of each period do."""
        key = self.file.key("attention.sliding_window_pattern", "global_attn_every_n_layers")
        if not isinstance(self.file.settings.values.get(key), list):
            period = self.file.settings.count(key, period)
        return self.kinds(lambda layer: layer % period > 0, "attention.sliding_window_pattern", "sliding_attention")


def build(file: Checkpoint) -> Graph:
    model = _ModernBert(file)
    width, size = model.width, file.count("feed_forward_length", "intermediate_size")
    file.ignore(r"decoder\.(weight|bias)")  # which fills in masked words
    window, sliding = file.count_or_zero("attention.sliding_window", "local_attention"), model.sliding(3)
    far = near = read_rope(file, model.heads.size)
    if file.settings.values.get("local_rope_theta", 1) is not None:  # a null gives all layers one rope
        near = read_rope(file, model.heads.size, local=True)

    def layer(index: int) -> Ops:
        # The first layer reads what the embeddings' own norm gave.
        first_norm = [model.norm("x", INPUT, model.names(index, "attn_norm", "attn_norm"))] if index else []
        qkv = file.linear("qkv", "x" if index else INPUT, model.names(index, "attn_qkv", "attn.Wqkv"), 3 * width, width)
        rope, radius = (near, window // 2) if window and sliding[index] else (far, None)
        gate_up = file.linear("gate_up", "y", model.names(index, "ffn_up", "mlp.Wi"), 2 * size, width)
        return (
            *first_norm,
            *model.split(qkv, model.heads.widths),
            *both_ways(model.attend(index, rope), radius),
            file.linear("o", "attended", model.names(index, "attn_output", "attn.Wo"), width, width),
            Add("middle", INPUT, "o"),
            model.norm("y", "middle", model.names(index, "ffn_norm", "mlp_norm")),
            *model.split(gate_up, (size, size), ("gate", "up")),
            Act("gated", "gate", "up", model.activation),
            file.linear("down", "gated", model.names(index, "ffn_down", "mlp.Wo"), width, size),
            Add("output", "middle", "down"),
        )

    if model.heads.widths != (width,) * 3:
        raise file.unsupported(f"a width of {width} with {model.heads.count} heads of {model.heads.size}")
    prefix = "model." if file.has(("", "model.final_norm")) else ""  # only a model with a head has it
    table = file.weight(("token_embd", f"{prefix}embeddings.tok_embeddings"), None, width)
    embed = Rows("embedded", table), model.norm("normed", "embedded", ("token_embd_norm", f"{prefix}embeddings.norm"))
    head = (model.norm("x", INPUT, ("output_norm", f"{prefix}final_norm")),)
    return encoder_graph(file, table, embed, tuple(map(layer, range(model.layer_count))), head)
