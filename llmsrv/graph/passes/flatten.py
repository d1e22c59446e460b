"""Joins a graph's blocks into one list of ops, in which every value has a name of its own."""

from llmsrv.graph.graph import Graph
from llmsrv.graph.ops import INPUT, Op
from llmsrv.graph.passes.instructions import ReadInput, ReplaceRows


def flatten(graph: Graph) -> list[Op]:
    """Gives the ops, of which the last writes the result."""
    ops: list[Op] = [] if graph.embed else [ReadInput("hidden", graph.width)]
    for number, block in enumerate(graph.blocks()):
        names = {op.out: f"{number}.{op.out}" for op in block} | ({INPUT: ops[-1].out} if ops else {})
        ops += [op.renamed(names) for op in block]
        if number == 0 and graph.embed:
            ops.append(ReplaceRows("embedded", ops[-1].out))
    return ops
