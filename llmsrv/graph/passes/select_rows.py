"""Drops the rows that nothing is asked of, as early as it can. A prefill then skips most of its last layer."""

from llmsrv.graph.ops import Op
from llmsrv.graph.passes.instructions import SelectRows


def select_rows(ops: list[Op]) -> tuple[list[Op], list[Op]]:
    """Splits a graph that has a head into the ops that run on every row, and those that run on selected rows."""
    cut = 1 + max(index for index, op in enumerate(ops) if op.mixes_tokens or op.reads_batch)
    body, tail = ops[:cut], ops[cut:]
    needed = {name for op in tail for name in op.reads}
    names = {op.out: f"{op.out}/selected" for op in body if op.out in needed}
    return body, [*(SelectRows(new, old) for old, new in names.items()), *(op.renamed(names) for op in tail)]
