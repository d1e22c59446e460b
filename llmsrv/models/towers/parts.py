"""Collects the parts of a tower's graph."""

from llmsrv.graph import INPUT, Graph, Ops


class Parts:
    def __init__(self) -> None:
        self._blocks: list[Ops] = []
        self._widths: list[int] = []

    def add(self, width: int, ops: Ops) -> int:
        """Adds a block whose input has this width, and gives its number."""
        self._blocks.append(ops)
        self._widths.append(width)
        return len(self._blocks) - 1

    def graph(self, width: int) -> Graph:
        return Graph(width, (), tuple(self._blocks), (), part_widths=tuple(self._widths))


def chained(first: Ops, second: Ops) -> Ops:
    """Gives one block, in which the second reads the result of the first."""
    if not first:
        return second
    names = {INPUT: first[-1].out} | {op.out: f"next.{op.out}" for op in second}
    return *first, *(op.renamed(names) for op in second)
