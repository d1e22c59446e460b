"""Seeded random LoRA adapters for any graph."""

from collections.abc import Iterator

import numpy as np

from llmsrv.backend.testing.synthetic import matrix
from llmsrv.graph import Graph, Linear, LowRank
from llmsrv.graph.passes import adapt

ADAPTERS = 3


def with_adapters(graph: Graph) -> Graph:
    """Gives adapter 0 every Linear, adapter 1 every other one, and adapter 2, of a high rank, every third."""
    rng, count = np.random.default_rng(3), 0

    def terms(op: Linear) -> Iterator[LowRank]:
        nonlocal count
        count += 1
        for adapter, (rank, kind) in enumerate(((4, "F32"), (1, "BF16"), (19, "F16"))):
            if count % (adapter + 1) == 0:
                a, b = matrix(rng, rank, op.weight.columns), matrix(rng, op.weight.rows, rank, kind)
                yield LowRank(adapter, a, b, 0.25 * (adapter + 1))

    return adapt(graph, terms)
