"""Queries that grow with their position, as in Mistral's later models."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from llmsrv.graph import Act, Bytes, Ops, Rows, Weight
from llmsrv.graph.weights import Index
from llmsrv.models.checkpoint import Checkpoint, constant

_LONGEST_CONTEXT = 1 << 22  # since the growth is a table with a row for each position


class QueryGrowth(NamedTuple):
    """Says that the query at position p grows by ceiling * sigmoid(table[p]).

    That growth is 1 + beta * ln(1 + p // original context). It goes through a sigmoid because Act is the op that
    multiplies two values. Keys do not depend on it, so a context shift needs only to turn them, as in Llama.
    """

    table: Weight
    ceiling: float

    def ops(self, out: str, q: str) -> Ops:
        """Applies all of the growth but the ceiling, which belongs in attention's scale."""
        return Rows("growth", self.table, by="position"), Act(out, "growth", q, "sigmoid")


def read_query_growth(file: Checkpoint) -> QueryGrowth | None:
    """Reads the growth, if the model has one. Call it after read_rope, which may lengthen the context."""
    settings = file.settings
    if file.is_gguf:
        beta_key, original_key = (f"{file.family}.attention.temperature_{name}" for name in ("scale", "length"))
        if original_key not in settings:
            original_key = f"{file.family}.rope.scaling.original_context_length"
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
    return QueryGrowth(replace(constant(beta, original), shape=table.shape, recode=recode), ceiling)
