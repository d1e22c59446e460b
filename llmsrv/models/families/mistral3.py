"""Mistral Small 3.1 and later, Ministral 3 and Devstral 2: Llama whose queries may grow with their position."""

from dataclasses import replace

import numpy as np

from llmsrv.graph import Act, Bytes, Graph, Ops, Rows, Weight
from llmsrv.graph.weights import Index
from llmsrv.models.checkpoint import Checkpoint, constant
from llmsrv.models.decoder import Decoder
from llmsrv.models.families.llama import MISTRAL_WINDOW
from llmsrv.models.rope import read_rope

_LONGEST_CONTEXT = 1 << 22  # since the growth is a table with a row for each position


def build(file: Checkpoint) -> Graph:
    model = Decoder(file)
    file.expect("model_type", "mistral", "ministral3")  # of the text model
    rope = read_rope(file, model.heads.size)
    window = model.window(MISTRAL_WINDOW if file.settings.values.get("model_type") == "mistral" else None)
    growth = _read_growth(file)

    def attention(index: int) -> Ops:
        if not growth:
            return model.attend(index, rope, window)
        table, ceiling = growth
        return (
            Rows("growth", table, by="position"),
            Act("q_scaled", "growth", "q", "sigmoid"),
            *model.attend(index, rope, window, inputs=("q_scaled", "k", "v"), scale=ceiling * model.heads.size**-0.5),
        )

    def layer(index: int) -> Ops:
        attention_ops = *model.permuted_qkv(index, rope), *attention(index), model.project_out(index)
        return model.residuals(index, attention_ops, model.feed_forward(index))

    return model.graph(layer)


def _read_growth(file: Checkpoint) -> tuple[Weight, float] | None:
    """Gives a table and a ceiling, such that the query at position p grows by ceiling * sigmoid(table[p]).

    That growth is 1 + beta * ln(1 + p // original context). It goes through a sigmoid because Act is the op that
    multiplies two values. Keys do not depend on it, so a context shift needs only to turn them, as in Llama.
    """
    settings = file.settings
    if file.is_gguf:
        beta_key, original_key = "mistral3.attention.temperature_scale", "mistral3.rope.scaling.original_context_length"
    else:
        settings = settings.section("rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters")
        beta_key, original_key = "llama_4_scaling_beta", "original_max_position_embeddings"
    if not settings.values.get(beta_key):
        return None
    beta, original = settings.positive(beta_key), settings.count(original_key, file.context_length)
    if file.context_length > _LONGEST_CONTEXT:
        raise file.unsupported(f"a context of over {_LONGEST_CONTEXT} tokens in this family")
    growth = 1 + beta * np.log1p(np.arange(file.context_length) // original)
    ceiling = 2 * (1 + beta * float(np.log1p(_LONGEST_CONTEXT // original)))
    table = np.log(growth / (ceiling - growth)).astype(np.float32)[:, None]

    def recode(rows: Index) -> Bytes:
        return np.ascontiguousarray(table[rows]).view(np.uint8)

    # The two settings stand for the table in the model's identity, which a flag that lengthens it must not change.
    return replace(constant(beta, original), shape=table.shape, recode=recode), ceiling
