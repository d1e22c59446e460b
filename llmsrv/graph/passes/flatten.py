"""Joins a graph's blocks into one list of ops, in which every value has a name of its own."""

from llmsrv.graph.graph import HIDDEN, Graph
from llmsrv.graph.ops import INPUT, Op
from llmsrv.graph.passes.instructions import ReadInput, ReplaceRows


def flatten(graph: Graph) -> tuple[list[Op], dict[str, str]]:
    """Gives the ops, and the name that each of the graph's outputs has among them."""
    ops: list[Op] = [ReadInput(f"given.{name}", name, width) for name, width in graph.inputs.items()]
    names = {name: f"given.{name}" for name in graph.inputs}  # by the names that the current block uses
    for number, block in enumerate(graph.blocks()):
        if ops and not (number == 0 and graph.cut_inputs):
            names = {INPUT: ops[-1].out}
        names |= {op.out: f"{number}.{op.out}" for op in block}
        ops += [op.renamed(names) for op in block]
        if number == 0 and graph.embed:
            ops.append(ReplaceRows("embedded", ops[-1].out))
    if graph.head or graph.cut_outputs:
        return ops, {port.name: names[port.name] for port in graph.cut_outputs}
    return ops, {HIDDEN: ops[-1].out}
