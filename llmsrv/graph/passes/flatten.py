"""Joins a graph's blocks into one list of ops, in which every value has a name of its own."""

from llmsrv.graph.graph import HIDDEN, Graph
from llmsrv.graph.ops import INPUT, Op
from llmsrv.graph.passes.instructions import ReadInput, ReplaceRows


def flatten(graph: Graph) -> tuple[list[Op], dict[str, str]]:
    """Gives the ops, and the name that each of the graph's outputs has among them."""
    if graph.part_widths:
        return _of_parts(graph), {}
    ops: list[Op] = [ReadInput(f"given.{name}", name, width) for name, width in graph.inputs.items()]
    names = {name: f"given.{name}" for name in graph.inputs}  # by the names that the current block uses
    for number, block in enumerate(graph.blocks()):
        if ops and not (number == 0 and graph.cut_inputs):
            names = {INPUT: ops[-1].out}
        names |= {op.out: f"{number}.{op.out}" for op in block}
        for op in block:
            ops.append(op.renamed(names))
            if number == 0 and graph.embed and op.out == (graph.replaced_value or block[-1].out):
                ops.append(ReplaceRows("embedded", ops[-1].out))
                names[op.out] = "embedded"
    if graph.head or graph.cut_outputs:
        return ops, {port.name: names[port.name] for port in graph.cut_outputs}
    return ops, {HIDDEN: ops[-1].out}


def _of_parts(graph: Graph) -> list[Op]:
    """Starts each part with a ReadInput of its own."""
    ops: list[Op] = []
    for number, (block, width) in enumerate(zip(graph.layers, graph.part_widths, strict=True)):
        names = {name: f"{number}.{name}" for name in (INPUT, *(op.out for op in block))}
        ops += [ReadInput(names[INPUT], HIDDEN, width), *(op.renamed(names) for op in block)]
    return ops
