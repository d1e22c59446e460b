"""Fuses ops into the instructions that a backend has kernels for. Only a value with one reader is fused away."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

from llmsrv.graph.caches import Rotation
from llmsrv.graph.graph import cache_of
from llmsrv.graph.ops import Act, Add, Attention, CausalConv, DeltaScan, ExpertFfn, Linear, Op, Rope, Route
from llmsrv.graph.passes.capabilities import Capabilities
from llmsrv.graph.passes.instructions import (
    GatedDeltaNet,
    Instruction,
    Matmul,
    MixtureOfExperts,
    Projection,
    RopeAttention,
)

T = TypeVar("T", bound=Op)


def fuse(ops: Sequence[Op], read_later: Collection[str], can: Capabilities) -> list[Instruction]:
    """Fuses each op with those that feed it, and makes every Linear a Matmul. `read_later` values are kept."""
    return _Fuser(ops, read_later, can).run()


def stack_matmuls(ops: Sequence[Instruction], apart: Collection[str], can: Capabilities) -> list[Instruction]:
    """Joins matmuls of one input, such as Q, K and V, into the first of them. Those that write `apart` stay alone."""
    stacks: dict[Hashable, Instruction] = {}
    for index, op in enumerate(ops):
        if isinstance(op, Matmul) and _stacks(op.projections[0], can) and op.writes[0] not in apart:
            key = op.x, can.matrix_form(op.linears[0].weight)
            first = stacks.get(key)
            stacks[key] = Matmul(op.x, first.projections + op.projections) if isinstance(first, Matmul) else op
        else:
            stacks[index] = op
    return list(stacks.values())


def _stacks(projection: Projection, can: Capabilities) -> bool:
    return not (projection.residual or projection.linear.cap) and (can.stacks_gates or not projection.gate)


class _Fuser:
    def __init__(self, ops: Sequence[Op], read_later: Collection[str], can: Capabilities) -> None:
        self._ops, self._can = ops, can
        self._readers = Counter([*read_later, *(name for op in ops for name in op.reads)])
        self._writers: dict[str, Instruction] = {}  # in the order in which they run
        self._next_state = dict(
            pairwise(cache for op in ops if (cache := cache_of(op)) and not isinstance(op, Attention))
        )

    def run(self) -> list[Instruction]:
        for op in self._ops:
            self._writers[op.out] = self._fused(op) or op
        return [
            Matmul(op.x, (Projection(op.out, op),)) if isinstance(op, Linear) else op for op in self._writers.values()
        ]

    def _fused(self, op: Op) -> Instruction | None:
        match op:
            case Act() if op.function in self._can.gates:
                return self._gated(op)
            case Add() if self._can.residuals:
                return self._with_residual(op, op.b, op.a) or self._with_residual(op, op.a, op.b)
            case Attention() if RopeAttention in self._can.fuses:
                return self._with_rope(op)
            case ExpertFfn() if MixtureOfExperts in self._can.fuses:
                return self._mixture(op)
            case DeltaScan() if GatedDeltaNet in self._can.fuses:
                return self._delta_net(op)
        return None

    def _feeding(self, name: str | None, kind: type[T]) -> T | None:
        """Gives the op that writes a value, if it is of this kind, is not fused yet, and has one reader."""
        writer = self._writers.get(name) if name and self._readers[name] == 1 else None
        return writer if isinstance(writer, kind) else None

    def _absorb(self, *ops: Op) -> None:
        for op in ops:
            del self._writers[op.out]

    def _gated(self, op: Act) -> Matmul | None:
        gate, up = self._feeding(op.gate, Linear), self._feeding(op.up, Linear)
        if not gate or not up or gate.cap or up.cap or (gate.x, gate.weight.rows) != (up.x, up.weight.rows):
            return None
        if self._can.matrix_form(gate.weight) != self._can.matrix_form(up.weight):
            return None
        self._absorb(gate, up)
        return Matmul(up.x, (Projection(op.out, up, gate, op.function),))

    def _with_residual(self, op: Add, product: str, residual: str) -> Matmul | None:
        linear = self._feeding(product, Linear)
        if not linear or linear.cap:
            return None
        self._absorb(linear)
        return Matmul(linear.x, (Projection(op.out, linear, residual=residual),))

    def _with_rope(self, op: Attention) -> RopeAttention:
        def before_rope(name: str) -> tuple[str, Rotation | None]:
            rope = self._feeding(name, Rope)
            if not rope or rope.rotation.head_size != op.cache.key_size:
                return name, None
            self._absorb(rope)
            return rope.x, rope.rotation

        q, q_rotation = before_rope(op.q)
        k, k_rotation = before_rope(op.k) if op.k else (None, None)
        return RopeAttention(replace(op, q=q, k=k), q_rotation, k_rotation)

    def _mixture(self, op: ExpertFfn) -> MixtureOfExperts | None:
        route, first = self._feeding(op.routes, Route), op.experts[0]
        if not route or first.down.weight.rows != first.up.weight.columns:
            return None
        self._absorb(route)
        return MixtureOfExperts(route, op)

    def _delta_net(self, op: DeltaScan) -> GatedDeltaNet | None:
        act = self._feeding(op.x, Act)
        if not act or act.up or act.function != "silu":
            return None
        conv = self._feeding(act.gate, CausalConv)
        if not conv or conv.bias or self._next_state.get(conv.cache) != op.cache:
            return None
        self._absorb(conv, act)
        return GatedDeltaNet(conv, op)
