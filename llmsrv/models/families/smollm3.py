"""SmolLM3: Llama in which every fourth layer has no rope."""

from llmsrv.graph import Graph, Ops
from llmsrv.models.checkpoint import Checkpoint
from llmsrv.models.decoder import Decoder
from llmsrv.models.rope import read_rope


def build(file: Checkpoint) -> Graph:
    model = Decoder(file)
    file.expect("use_sliding_window", False)
    rope = read_rope(file, model.heads.size)
    period = file.settings.count("no_rope_layer_interval", 4)
    # In spite of its name, the list has a 1 for each layer that has rope.
    has_rope = model.switches("no_rope_layers", lambda index: (index + 1) % period > 0)

    def layer(index: int) -> Ops:
        own = rope if has_rope[index] else None
        attention_ops = *model.permuted_qkv(index, own), *model.attend(index, own), model.project_out(index)
        return model.residuals(index, attention_ops, model.feed_forward(index))

    return model.graph(layer)
