"""What encoders share: attention in both directions, and a graph that ends in embeddings."""

from dataclasses import replace

from llmsrv.graph import INPUT, Attention, Graph, Linear, Ops, Weight
from llmsrv.models.checkpoint import Checkpoint


def both_ways(attention_ops: Ops, radius: int | None = None, position_bias: Weight | None = None) -> Ops:
    """Takes what `Decoder.attend` gave, and lets each token see the later ones too."""
    *rope_ops, attention = attention_ops
    assert isinstance(attention, Attention)
    return *rope_ops, replace(attention, causal=False, radius=radius, position_bias=position_bias)


def encoder_graph(file: Checkpoint, table: Weight, embed: Ops, layers: tuple[Ops, ...], head: Ops = ()) -> Graph:
    """Assembles an encoder whose embeddings are the result of `head`, or else of the last layer."""
    # Its logits are never asked for, but what the head's last Linear reads is the embedding.
    logits = Linear("logits", head[-1].out if head else INPUT, table)
    return Graph(table.columns, embed, layers, (*head, logits), longest_input=file.context_length)
