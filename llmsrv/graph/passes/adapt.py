"""Gives a graph's matmuls their LoRA adapters. No op is added, so all else is fused and placed as it was."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from llmsrv.graph.graph import Graph
from llmsrv.graph.ops import Linear, LowRank, Ops


def adapt(graph: Graph, terms_of: Callable[[Linear], Iterable[LowRank]]) -> Graph:
    def adapted(block: Ops) -> Ops:
        return tuple(replace(op, adapters=tuple(terms_of(op))) if isinstance(op, Linear) else op for op in block)

    return replace(
        graph, embed=adapted(graph.embed), layers=tuple(map(adapted, graph.layers)), head=adapted(graph.head)
    )
