"""Runs the passes in order: check, flatten, select rows, fuse, stack, and find liveness."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from llmsrv.graph.caches import StateCache
from llmsrv.graph.graph import Graph, cache_of
from llmsrv.graph.image_ops import Deepstack
from llmsrv.graph.ops import Op
from llmsrv.graph.passes.capabilities import Capabilities
from llmsrv.graph.passes.flatten import flatten
from llmsrv.graph.passes.fuse import fuse, stack_matmuls
from llmsrv.graph.passes.instructions import GatedDeltaNet, Instruction, Matmul, ReadInput, ReplaceRows, SelectRows
from llmsrv.graph.passes.liveness import last_uses
from llmsrv.graph.passes.select_rows import select_rows


@dataclass(frozen=True)
class Lowered:
    """Holds a graph's instructions. No stacked matmul writes its results, or what embeddings go into."""

    body: list[Instruction]  # runs on every row
    tail: list[Instruction]  # runs on selected rows, and its last instruction gives logits; empty without a head
    outputs: dict[str, str]  # the value for each of the graph's outputs; empty with a head, or with parts
    part_results: tuple[str, ...] = ()  # the value that each part ends with, which later parts may overwrite

    @property
    def parts(self) -> list[list[Instruction]]:
        """Cuts the body where each part starts. A graph without parts has one."""
        if not self.part_results:
            return [self.body]
        starts = [index for index, op in enumerate(self.body) if isinstance(op, ReadInput)]
        return [self.body[start:stop] for start, stop in pairwise([*starts, len(self.body)])]

    @property
    def instructions(self) -> list[Instruction]:
        return self.body + self.tail

    @property
    def logits(self) -> str:
        return self.tail[-1].writes[0]

    @property
    def last_hidden(self) -> str:
        """Names the value that the logits are computed from."""
        return self.tail[-1].reads[0]

    @property
    def recurrent(self) -> dict[StateCache, Instruction]:
        """Gives the instruction of each recurrent state, in the neutral order. A delta net's two go by its scan's."""
        found: dict[StateCache, Instruction] = {}
        for op in self.body:
            if isinstance(op, GatedDeltaNet):
                found[op.scan.cache] = op
            elif isinstance(op, Op) and isinstance(cache := cache_of(op), StateCache):
                found[cache] = op
        return found

    @cached_property
    def lasting(self) -> set[str]:
        """Names the values that must last: the results, and what the tail selects from, since it may run again."""
        if not self.tail:
            return set(self.outputs.values())
        return {self.logits, self.last_hidden, *(op.x for op in self.tail if isinstance(op, SelectRows))}

    @cached_property
    def read_as_floats(self) -> set[str]:
        """Names the values that are more than the input of matmuls, which may want theirs in another form."""
        others = (op.reads[1:] if isinstance(op, Matmul) else op.reads for op in self.instructions)
        return self.lasting.union(self.part_results, *others)

    def dead_after(self, op: Instruction) -> list[str]:
        """Names the values that nothing needs once this instruction has run."""
        return self._last_uses[op.writes[0]]

    @cached_property
    def _last_uses(self) -> dict[str, list[str]]:
        return last_uses(self.instructions, self.lasting)


def lower(graph: Graph, can: Capabilities) -> Lowered:
    """Turns a graph into the instructions that a backend has, or raises a BackendError that names what it lacks."""
    can.check_ops(graph.ops())
    graph.check_caches()
    ops, outputs = flatten(graph)
    embedded = [op.x for op in ops if isinstance(op, ReplaceRows | Deepstack)]
    if graph.head:
        body, (*tail, logits) = select_rows(ops)
        selected = [op.x for op in tail if isinstance(op, SelectRows)]
        lowered = Lowered(
            stack_matmuls(fuse(body, selected, can), embedded, can),
            stack_matmuls(fuse(tail, logits.reads, can), logits.reads, can) + fuse([logits], (), can),
            outputs,
        )
    else:
        of_parts = tuple(f"{number}.{graph.layers[number][-1].out}" for number in range(len(graph.part_widths)))
        results = [*outputs.values(), *of_parts]
        lowered = Lowered(stack_matmuls(fuse(ops, results, can), results + embedded, can), [], outputs, of_parts)
    can.check_fused(lowered.instructions)
    return lowered
