"""Finds where each value is read for the last time, so that a backend can reuse its memory."""

from collections.abc import Collection, Sequence

from llmsrv.graph.passes.instructions import Instruction


def last_uses(instructions: Sequence[Instruction], lasting: Collection[str]) -> dict[str, list[str]]:
    """Gives the values that are dead after each instruction, which it names by the first value that it writes."""
    last_user = {name: op for op in instructions for name in (*op.reads, *op.writes)}
    return {
        op.writes[0]: [
            name for name in dict.fromkeys((*op.reads, *op.writes)) if last_user[name] is op and name not in lasting
        ]
        for op in instructions
    }
