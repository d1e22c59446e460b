"""Mistral Small 3.1 and later, Ministral 3 and Devstral 2: Llama whose queries may grow with their position."""

from llmsrv.graph import Graph, Ops
from llmsrv.models.checkpoint import Checkpoint
from llmsrv.models.decoder import Decoder
from llmsrv.models.families.llama import MISTRAL_WINDOW
from llmsrv.models.query_growth import read_query_growth
from llmsrv.models.rope import read_rope


def build(file: Checkpoint) -> Graph:
    model = Decoder(file)
    file.expect("model_type", "mistral", "ministral3")  # of the text model
    rope = read_rope(file, model.heads.size)
    window = model.window(MISTRAL_WINDOW if file.settings.values.get("model_type") == "mistral" else None)
    growth = read_query_growth(file)

    def attention(index: int) -> Ops:
        if not growth:
            return model.attend(index, rope, window)
        scale = growth.ceiling * model.heads.size**-0.5
        attended = model.attend(index, rope, window, inputs=("q_scaled", "k", "v"), scale=scale)
        return *growth.ops("q_scaled", "q"), *attended

    def layer(index: int) -> Ops:
        attention_ops = *model.permuted_qkv(index, rope), *attention(index), model.project_out(index)
        return model.residuals(index, attention_ops, model.feed_forward(index))

    return model.graph(layer)
