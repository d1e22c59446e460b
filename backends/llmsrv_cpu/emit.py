"""Builds the native program: packs the weights, and gives each value a buffer for as long as it is needed."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple, assert_never

import gguf
import numpy as np

from llmsrv.backend import BackendError
from llmsrv.graph import FLOAT_TYPES, Affine, Bytes, Floats, Graph, Linear, Weight, ops
from llmsrv_cpu import _native
from llmsrv_cpu.fuse import Instruction, Project, ReadHidden, Select, lower, reads, writes


def packed_type(weight: Weight) -> _native.WeightType:
    if weight.type not in _native.WeightType.__members__:
        raise BackendError(
            f"the CPU backend cannot run {weight.name!r}, whose type is {weight.type}; "
            f"use a file whose tensors are all of these: {', '.join(_native.WeightType.__members__)}"
        )
    return _native.WeightType[weight.type]


def emit(graph: Graph, program: _native.Program) -> None:
    instructions, result = lower(graph)
    _Emitter(graph, program, instructions, result).run()


@cache
def _lattice(kind: str) -> Bytes:
    """The points that the codes of an IQ1, IQ2 or IQ3 type name, as the gguf package has them. Empty for others."""
    if not kind.startswith(("IQ1", "IQ2", "IQ3")):
        return np.empty(0, np.uint8)
    definition = getattr(gguf.quants, kind)
    definition.init_grid()
    return np.asarray(definition.grid.ravel() + kind.startswith("IQ1"), np.uint8)


def _floats(weight: Weight | None) -> Floats | None:
    return weight.to_floats() if weight else None


class _Shape(NamedTuple):
    width: int
    quantized: bool
    selected: bool


class _Emitter:
    def __init__(self, graph: Graph, program: _native.Program, instructions: list[Instruction], result: str) -> None:
        self._width = graph.width
        self._program = program
        self._instructions = instructions
        self._result = result
        self._matrices: dict[Weight, _native.Matrix] = {}
        self._live: dict[str, tuple[_Shape, _native.Buffer]] = {}
        self._spare: dict[_Shape, list[_native.Buffer]] = defaultdict(list)
        self._selected = False
        self._recurrent = graph.recurrent
        self._cache_indices = (index for _, index in graph.blocks() if index >= 0)
        self._read_quantized: set[str] = set()
        self._states = reads(instructions[-1])[0] if graph.head else None
        self._outputs = {result, self._states or result}
        self._read_as_floats = set(self._outputs)
        for op in instructions:
            self._note_reads(op)

    def run(self) -> None:
        last_reader = {name: op for op in self._instructions for name in reads(op)}
        for op in self._instructions:
            self._emit(op)
            for name in dict.fromkeys((*reads(op), *writes(op))):
                if last_reader.get(name, op) is op and name not in self._outputs:
                    shape, buffer = self._live.pop(name)
                    self._spare[shape].append(buffer)
        self._program.finish(self._read(self._result), self._read(self._states) if self._states else None)

    def _note_reads(self, op: Instruction) -> None:
        if not isinstance(op, Project):
            self._read_as_floats.update(reads(op))
            return
        self._read_as_floats.update(reads(op)[1:])
        for projection in op.projections:
            for linear in filter(None, (projection.linear, projection.gate)):
                (self._read_as_floats if linear.weight.type in FLOAT_TYPES else self._read_quantized).add(op.x)

    def _emit(self, op: Instruction) -> None:
        program, inputs = self._program, [self._read(name) for name in reads(op)]
        width = inputs[0].width if inputs else self._width
        match op:
            case ReadHidden():
                program.read_hidden(self._write(op.out, width))
            case ops.Rows():
                program.look_up(self._matrix(op.table), _native.Lookup[op.by], self._write(op.out, op.table.columns))
            case Select():
                self._selected = True
                program.select(inputs[0], self._write(op.out, width))
            case ops.Norm():
                how = op.weight.to_floats(), op.epsilon, op.centred, _floats(op.bias)
                program.norm(inputs[0], *how, self._write(op.out, width))
            case ops.Rope():
                frequencies = op.rotation.frequencies.tolist()
                program.rope(inputs[0], frequencies, op.rotation.head_size, self._write(op.out, width))
            case ops.Attention():
                index = next(self._cache_indices)
                if op.k:
                    program.remember(inputs[1], inputs[2], index)
                scoring = op.heads, op.scale, op.cap or 0, _floats(op.sinks), op.causal
                program.attend(inputs[0], index, *scoring, self._write(op.out, width))
            case ops.GatedDelta():
                (x, forget, learn), index = inputs, next(self._cache_indices)
                shape = self._recurrent[index]
                vectors = op.taps.to_floats(), op.rates.to_floats(), op.forget_bias.to_floats()
                out = self._write(op.out, shape.value_heads * shape.value_size)
                program.gated_delta(x, forget, learn, index, shape.taps, vectors, op.epsilon, op.tiled, out)
            case ops.Act():
                up, out = inputs[1] if op.up else None, self._write(op.out, inputs[-1].width)
                program.activate(_native.Activation[op.function], inputs[0], up, out)
            case ops.Add():
                program.add(inputs[0], inputs[1], self._write(op.out, width))
            case ops.Scale():
                program.scale(inputs[0], np.resize(op.weight.to_floats(), width), self._write(op.out, width))
            case ops.Columns():
                program.columns(inputs[0], op.start, self._write(op.out, op.count))
            case ops.Join():
                program.join(inputs[0], inputs[1], self._write(op.out, width + inputs[1].width))
            case ops.Experts():
                experts = [tuple(map(self._affine, expert)) for expert in op.experts]
                routing = op.used, _native.Activation[op.function], op.renormalized, _floats(op.gains)
                program.mix_experts(inputs[0], inputs[1], experts, *routing, self._write(op.out, width))
            case Project():
                self._project(inputs[0], op)
            case Linear():
                raise AssertionError("lowering makes every Linear a Project")
            case _:
                assert_never(op)

    def _project(self, x: _native.Buffer, op: Project) -> None:
        projections = [
            (
                self._affine(projection.linear),
                self._affine(projection.gate) if projection.gate else None,
                self._read(projection.residual) if projection.residual else None,
                self._write(projection.out, projection.linear.weight.rows),
                projection.out in self._read_as_floats,
                _native.Activation[projection.function],
                projection.linear.cap or 0.0,
            )
            for projection in op.projections
        ]
        self._program.project(x, projections)

    def _read(self, name: str) -> _native.Buffer:
        return self._live[name][1]

    def _write(self, name: str, width: int) -> _native.Buffer:
        shape = _Shape(width, name in self._read_quantized, self._selected)
        buffer = self._spare[shape].pop() if self._spare[shape] else self._program.new_buffer(*shape)
        self._live[name] = shape, buffer
        return buffer

    def _affine(self, linear: Linear | Affine) -> tuple[_native.Matrix, Floats | None]:
        return self._matrix(linear.weight), _floats(linear.bias)

    def _matrix(self, weight: Weight) -> _native.Matrix:
        if weight not in self._matrices:
            matrix = self._program.new_matrix(packed_type(weight), weight.rows, weight.columns, _lattice(weight.type))
            self._matrices[weight] = matrix
            for first_row, rows in weight.chunks(_native.STRIP_ROWS):
                self._program.pack(matrix, first_row, rows)
        return self._matrices[weight]
