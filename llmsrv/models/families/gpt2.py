"""GPT-2, whose positions are a table."""

from llmsrv.graph import INPUT, Add, Graph, Linear, Ops, Rows
from llmsrv.models.checkpoint import Checkpoint, Names, transposed
from llmsrv.models.decoder import LayerNormDecoder


class _Gpt2(LayerNormDecoder):
    layer_prefix = "h"
    usual_activation = "gelu_tanh"

    def linear(self, out: str, x: str, names: Names, outputs: int, inputs: int) -> Linear:
        file = self.file
        if file.is_gguf:
            return file.linear(out, x, names, outputs, inputs)
        return Linear(out, x, file.packed(transposed(file.floats(names, inputs, outputs))), file.bias(names, outputs))


def build(file: Checkpoint) -> Graph:
    model = _Gpt2(file)
    file.expect("scale_attn_weights", True)
    file.expect("scale_attn_by_inverse_layer_idx", False)
    file.ignore(r"h\.\d+\.attn\.(masked_)?bias")  # the causal mask
    width = model.width

    def layer(index: int) -> Ops:
        fused = model.linear("qkv", "x", model.names(index, "attn_qkv", "attn.c_attn"), sum(model.heads.widths), width)
        attention = model.attend(index, None)
        return (
            model.norm("x", INPUT, model.names(index, "attn_norm", "ln_1")),
            *model.split(fused, model.heads.widths),
            *attention,
            model.linear("o", "attended", model.names(index, "attn_output", "attn.c_proj"), width, width),
            Add("middle", INPUT, "o"),
            model.norm("y", "middle", model.names(index, "ffn_norm", "ln_2")),
            *model.ungated(index, "y", "mlp.c_fc", "mlp.c_proj"),
            Add("output", "middle", "down"),
        )

    table, logits = model.tables(("token_embd", "wte"))
    places = file.unpacked(("position_embd", "wpe"), file.context_length, width)
    embed = Rows("embedded", table), Rows("placed", places, by="position"), Add("sum", "embedded", "placed")
    head = model.norm("x", INPUT, ("output_norm", "ln_f")), logits
    return Graph(width, embed, tuple(map(layer, range(model.layer_count))), head)
