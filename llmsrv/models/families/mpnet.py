"""MPNet: RoBERTa with a bias on each attention score, by the distance between its two tokens."""

import numpy as np

from llmsrv.graph import INPUT, Graph, Ints, Linear, Ops
from llmsrv.models.checkpoint import Checkpoint, reworked
from llmsrv.models.encoder import both_ways
from llmsrv.models.families.bert import Bert

# transformers has these three built in, whatever a config says.
_BUCKETS = 32
_FURTHEST = 128
_FIRST_POSITION = 2


def _buckets() -> Ints:
    """Gives the bucket of each distance from -128 to 128.

    Each direction has 16. Half are for the distances under 8, and the others share the rest on a logarithmic scale.
    """
    distances = np.arange(-_FURTHEST, _FURTHEST + 1)
    sizes, each_way, exact = np.abs(distances), _BUCKETS // 2, _BUCKETS // 4
    steps = np.log2(np.maximum(sizes, exact) / exact) / np.log2(_FURTHEST / exact) * (each_way - exact)
    buckets = np.where(sizes < exact, sizes, np.minimum(exact + steps, each_way - 1))
    return np.where(distances > 0, buckets + each_way, buckets).astype(np.int32)


def build(file: Checkpoint) -> Graph:
    model, buckets = Bert(file), _buckets()
    width, heads = model.width, model.heads.count
    file.expect("relative_attention_num_buckets", _BUCKETS)
    by_bucket = file.floats(("", "encoder.relative_attention_bias"), _BUCKETS, heads)
    bias = reworked(by_bucket, heads * len(buckets), lambda values: values[buckets].T)

    def layer(index: int) -> Ops:
        def projection(name: str, x: str) -> Linear:
            return file.linear(name, x, model.names(index, "", f"attention.attn.{name}"), width, width)

        attention = both_ways(model.attend(index, None), position_bias=bias)
        attention_ops = *(projection(name, INPUT) for name in "qkv"), *attention, projection("o", "attended")
        ffn_ops = model.ungated(index, "y", "intermediate.dense", "output.dense")
        return model.normed_after(index, attention_ops, ffn_ops, ("attention.LayerNorm", "output.LayerNorm"))

    return model.encoder(layer, "embeddings.LayerNorm", first_position=_FIRST_POSITION)
