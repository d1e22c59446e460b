"""Turns a graph into the instructions that kernels carry out."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, get_args

from llmsrv.backend import BackendError
from llmsrv.graph import INPUT, Act, Activation, Add, Attention, GatedDelta, Graph, Linear, Op, Rope, Rotation, Weight
from llmsrv.graph.ops import Experts, inputs_of, needs_every_row

FUNCTIONS = get_args(Activation)  # in the order of kernels/rowwise.cu
_MOST_HEAD_SIZE = 512  # as in kernels/cells.cuh
_MOST_EXPERTS = 1024  # as in kernels/experts.cu


@dataclass(frozen=True)
class Select:
    """Takes the rows whose scores or states are wanted."""

    out: str
    x: str


@dataclass(frozen=True)
class Project:
    """Linears of one input, as one matrix. A gated one has two, and gives silu(first) * second."""

    outs: tuple[str, ...]
    x: str
    linears: tuple[Linear, ...]
    gated: bool = False
    residual: str | None = None


@dataclass(frozen=True)
class Attend:
    """Attention that first turns its queries and keys."""

    out: str
    q: str
    k: str | None
    v: str | None
    heads: int
    scale: float
    cache: int
    cap: float | None
    sinks: Weight | None
    causal: bool
    q_rotation: Rotation | None = None
    k_rotation: Rotation | None = None


@dataclass(frozen=True)
class Scan:
    out: str
    x: str
    forget: str
    learn: str
    op: GatedDelta  # for its weights
    cache: int


Instruction = Op | Select | Project | Attend | Scan  # but never a bare Linear, Attention or GatedDelta


@dataclass(frozen=True)
class Lowered:
    """`body` runs on every row. With a head, `tail` runs on wanted rows only, and its last instruction gives logits."""

    body: list[Instruction]
    tail: list[Instruction]
    result: str
    states: str

    @property
    def instructions(self) -> list[Instruction]:
        return self.body + self.tail


def reads(op: Instruction) -> list[str]:
    return list(_inputs(op).values())


def writes(op: Instruction) -> tuple[str, ...]:
    return op.outs if isinstance(op, Project) else (op.out,)


def lower(graph: Graph) -> Lowered:
    """A graph without `embed` reads its hidden states as INPUT. Raises BackendError for what has no kernel."""
    _check(graph)
    ops: list[Instruction] = []
    result = states = INPUT
    for number, (block, cache) in enumerate(graph.blocks()):
        names = {INPUT: result} | {op.out: f"{number}/{op.out}" for op in block}
        for op in block:
            ops.append(_renamed(_instruction(op, cache), names))
            states, result = result, names[op.out]
    if not graph.head:
        return Lowered(_fused(ops, {result}, graph), [], result, result)

    # Once no op needs a row's token or position, unwanted rows can go: a prefill skips most of its last layer.
    cut = max(
        (index + 1 for index, op in enumerate(ops) if isinstance(op, Attend | Scan) or needs_every_row(op)), default=0
    )
    early = {INPUT, *(name for op in ops[:cut] for name in writes(op))}
    needed = [states, *(name for op in ops[cut:] for name in reads(op))]
    kept = {name: f"{name}/wanted" for name in needed if name in early}
    tail = [*(Select(new, old) for old, new in kept.items()), *(_renamed(op, kept) for op in ops[cut:])]
    states = kept.get(states, states)
    tail = [*_fused(tail[:-1], {states, *reads(tail[-1])}, graph), tail[-1]]
    return Lowered(_fused(ops[:cut], set(kept), graph), tail, result, states)


def _check(graph: Graph) -> None:
    size = max((cache.head_size for cache in graph.caches), default=0)
    experts = max((len(op.experts) for op in graph.ops() if isinstance(op, Experts)), default=0)
    for wrong, limit in (
        (size > _MOST_HEAD_SIZE, f"heads of up to {_MOST_HEAD_SIZE} dimensions, and this model's have {size}"),
        (experts > _MOST_EXPERTS, f"up to {_MOST_EXPERTS} experts, and this model has {experts}"),
        (
            any(cache.value_size % 32 or cache.key_size % 32 for cache in graph.recurrent),
            "recurrent heads only in multiples of 32",
        ),
    ):
        if wrong:
            raise BackendError(f"the cuda backend takes {limit}; use --backend cpu")


def _instruction(op: Op, cache: int) -> Instruction:
    if isinstance(op, Act) and op.function not in FUNCTIONS:
        raise BackendError(f"the cuda backend has no kernel for this model's {type(op).__name__}; use --backend cpu")
    if isinstance(op, Linear):
        return Project((op.out,), op.x, (op,))
    if isinstance(op, Attention):
        return Attend(op.out, op.q, op.k, op.v, op.heads, op.scale, cache, op.cap, op.sinks, op.causal)
    if isinstance(op, GatedDelta):
        return Scan(op.out, op.x, op.forget, op.learn, op, cache)
    return op


def _inputs(op: Instruction) -> dict[str, str]:
    return inputs_of(op) | ({"residual": op.residual} if isinstance(op, Project) and op.residual else {})


def _renamed(op: Instruction, names: dict[str, str]) -> Instruction:
    changes: dict[str, Any] = {field: names.get(name, name) for field, name in _inputs(op).items()}
    outs = tuple(names.get(name, name) for name in writes(op))
    changes |= {"outs": outs} if isinstance(op, Project) else {"out": outs[0]}
    return replace(op, **changes)


def _fused(ops: list[Instruction], needed: set[str], graph: Graph) -> list[Instruction]:
    """`needed` values are read by something else, so they must be written, each to a buffer of its own."""
    uses = Counter([*needed, *(name for op in ops for name in reads(op))])
    made: dict[str, Instruction] = {}

    def sole_linear(name: str) -> Project | None:
        maker = made.get(name)
        return maker if uses[name] == 1 and isinstance(maker, Project) and _plain(maker) else None

    def unturned(name: str, head_size: int) -> tuple[str, Rotation | None]:
        maker = made.get(name)
        if uses[name] == 1 and isinstance(maker, Rope) and maker.rotation.head_size == head_size:
            del made[name]
            return maker.x, maker.rotation
        return name, None

    for op in ops:
        if isinstance(op, Act) and op.function == "silu" and op.up:
            gate, up = sole_linear(op.gate), sole_linear(op.up)
            if (
                gate
                and up
                and _stack_key(gate) == _stack_key(up)
                and gate.linears[0].weight.rows == up.linears[0].weight.rows
            ):
                del made[op.gate], made[op.up]
                op = Project((op.out,), up.x, gate.linears + up.linears, gated=True)
        elif isinstance(op, Add):
            own, other = (op.b, op.a) if sole_linear(op.b) else (op.a, op.b)
            if linear := sole_linear(own):
                del made[own]
                op = replace(linear, outs=(op.out,), residual=other)
        elif isinstance(op, Attend):
            size = graph.caches[op.cache].head_size
            q, q_rotation = unturned(op.q, size)
            k, k_rotation = unturned(op.k, size) if op.k else (None, None)
            op = replace(op, q=q, k=k, q_rotation=q_rotation, k_rotation=k_rotation)
        made[writes(op)[0]] = op
    return _stacked(list(made.values()), needed)


def _stacked(ops: list[Instruction], needed: set[str]) -> list[Instruction]:
    """Q, K and V become one matmul where their types agree."""
    stacks: dict[object, Instruction] = {}
    for index, op in enumerate(ops):
        if isinstance(op, Project) and _plain(op) and op.outs[0] not in needed:
            first = stacks.get(_stack_key(op))
            if isinstance(first, Project):
                op = replace(first, outs=first.outs + op.outs, linears=first.linears + op.linears)
            stacks[_stack_key(op)] = op
        else:
            stacks[index] = op
    return list(stacks.values())


def _plain(op: Project) -> bool:
    return not op.gated and op.residual is None and not op.linears[0].cap


def _stack_key(op: Project) -> tuple[str, str]:
    return op.x, op.linears[0].weight.type
