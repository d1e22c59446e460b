"""Turns a graph into one flat list of instructions, with each matmul's neighbours fused into it."""

from collections import Counter
from dataclasses import dataclass, replace

from llmsrv.graph import INPUT, Act, Activation, Add, Graph, Linear, Op
from llmsrv.graph.ops import inputs_of, needs_every_row, renamed


@dataclass(frozen=True)
class ReadHidden:
    out: str


@dataclass(frozen=True)
class Select:
    """Keeps only the rows whose logits or states are wanted."""

    out: str
    x: str


@dataclass(frozen=True)
class Projection:
    """out = function(gate) * linear + residual."""

    out: str
    linear: Linear
    gate: Linear | None = None
    residual: str | None = None
    function: Activation = "silu"


@dataclass(frozen=True)
class Project:
    x: str
    projections: tuple[Projection, ...]


_Plain = Op | ReadHidden | Select
Instruction = _Plain | Project  # but never a bare Linear


def reads(op: Instruction) -> list[str]:
    if isinstance(op, Project):
        return [op.x, *(projection.residual for projection in op.projections if projection.residual)]
    return list(inputs_of(op).values())


def writes(op: Instruction) -> list[str]:
    return [projection.out for projection in op.projections] if isinstance(op, Project) else [op.out]


def lower(graph: Graph) -> tuple[list[Instruction], str]:
    """The instructions, and the name of the result."""
    ops = _flatten(graph)
    if graph.head:
        ops = _select_early(ops)
    return _share_inputs(_fuse_epilogues(ops)), ops[-1].out


def _flatten(graph: Graph) -> list[_Plain]:
    ops: list[_Plain] = [] if graph.embed else [ReadHidden("hidden")]
    for number, block in enumerate(block for block, _ in graph.blocks()):
        names = {op.out: f"{number}.{op.out}" for op in block} | ({INPUT: ops[-1].out} if ops else {})
        ops += [renamed(op, names) for op in block]
    return ops


def _select_early(ops: list[_Plain]) -> list[_Plain]:
    """After the last op that needs every token, only wanted rows matter: a prefill skips most of its last layer."""
    cut = 1 + max(index for index, op in enumerate(ops) if isinstance(op, ReadHidden) or needs_every_row(op))
    before, after = ops[:cut], ops[cut:]
    needed = {name for op in after for name in reads(op)}
    names = {op.out: f"{op.out}.selected" for op in before if op.out in needed}
    return [*before, *(Select(new, old) for old, new in names.items()), *(renamed(op, names) for op in after)]


def _fuse_epilogues(ops: list[_Plain]) -> list[Instruction]:
    uses = Counter(name for op in ops for name in reads(op))
    fused: list[Instruction] = []

    def foldable(depth: int) -> Projection | None:
        """The instruction that far from the end, if it is a matmul with no residual whose result is read once."""
        last = fused[-depth] if len(fused) >= depth else None
        if isinstance(last, Project) and uses[last.projections[0].out] == 1 and not last.projections[0].residual:
            return last.projections[0]
        return None

    for op in ops:
        gate, last = foldable(2), foldable(1)
        if isinstance(op, Linear):
            fused.append(Project(op.x, (Projection(op.out, op),)))
        elif isinstance(op, Add) and last and last.out in (op.a, op.b):
            residual = op.a if last.out == op.b else op.b
            fused[-1] = Project(last.linear.x, (replace(last, out=op.out, residual=residual),))
        elif (
            isinstance(op, Act)
            and gate
            and last
            and (gate.linear.out, last.linear.out, gate.linear.x) == (op.gate, op.up, last.linear.x)
            and gate.linear.weight.rows == last.linear.weight.rows
            and not (gate.linear.cap or last.linear.cap)
        ):
            fused[-2:] = [Project(last.linear.x, (Projection(op.out, last.linear, gate.linear, function=op.function),))]
        else:
            fused.append(op)
    return fused


def _share_inputs(ops: list[Instruction]) -> list[Instruction]:
    """Independent matmuls of one input, such as Q, K and V, become one parallel stage."""
    merged: list[Instruction] = []
    for op in ops:
        last = merged[-1] if merged else None
        if (
            isinstance(op, Project)
            and isinstance(last, Project)
            and op.x == last.x
            and not {*reads(op)} & {*writes(last)}
        ):
            merged[-1] = Project(op.x, last.projections + op.projections)
        else:
            merged.append(op)
    return merged
