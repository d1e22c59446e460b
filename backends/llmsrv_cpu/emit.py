"""Builds the native program: packs the weights, and gives each value a buffer for as long as it is needed."""

from collections import defaultdict
from typing import NamedTuple, assert_never

from llmsrv.graph import Act, Add, Attention, BackendError, Floats, Graph, Linear, Norm, Rope, Rows, Weight
from llmsrv_cpu import _native
from llmsrv_cpu.fuse import Instruction, Project, ReadHidden, Select, lower, reads, writes

_FLOAT_TYPES = ("F32", "F16", "BF16")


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
        self._cache_layer = 0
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
                (self._read_as_floats if linear.weight.type in _FLOAT_TYPES else self._read_quantized).add(op.x)

    def _emit(self, op: Instruction) -> None:
        program, inputs = self._program, [self._read(name) for name in reads(op)]
        match op:
            case ReadHidden():
                program.read_hidden(self._write(op.out, self._width))
            case Rows():
                program.look_up(self._matrix(op.table), self._write(op.out, op.table.columns))
            case Select():
                self._selected = True
                program.select(inputs[0], self._write(op.out, inputs[0].width))
            case Norm():
                program.norm(inputs[0], op.weight.to_floats(), op.epsilon, self._write(op.out, inputs[0].width))
            case Rope():
                frequencies = op.rotation.frequencies.tolist()
                program.rope(inputs[0], frequencies, op.rotation.head_size, self._write(op.out, inputs[0].width))
            case Attention():
                q, k, v = inputs
                program.attend(q, k, v, self._cache_layer, op.scale, self._write(op.out, q.width))
                self._cache_layer += 1
            case Act():
                program.silu_times(inputs[0], inputs[1], self._write(op.out, inputs[0].width))
            case Add():
                program.add(inputs[0], inputs[1], self._write(op.out, inputs[0].width))
            case Project():
                projections = [
                    (
                        self._affine(projection.linear),
                        self._affine(projection.gate) if projection.gate else None,
                        self._read(projection.residual) if projection.residual else None,
                        self._write(projection.out, projection.linear.weight.rows),
                        projection.out in self._read_as_floats,
                    )
                    for projection in op.projections
                ]
                program.project(inputs[0], projections)
            case _:
                assert_never(op)

    def _read(self, name: str) -> _native.Buffer:
        return self._live[name][1]

    def _write(self, name: str, width: int) -> _native.Buffer:
        shape = _Shape(width, name in self._read_quantized, self._selected)
        buffer = self._spare[shape].pop() if self._spare[shape] else self._program.new_buffer(*shape)
        self._live[name] = shape, buffer
        return buffer

    def _affine(self, linear: Linear) -> tuple[_native.Matrix, Floats | None]:
        return self._matrix(linear.weight), linear.bias.to_floats() if linear.bias else None

    def _matrix(self, weight: Weight) -> _native.Matrix:
        if weight not in self._matrices:
            matrix = self._matrices[weight] = self._program.new_matrix(packed_type(weight), weight.rows, weight.columns)
            for first_row, rows in weight.chunks(_native.STRIP_ROWS):
                self._program.pack(matrix, first_row, rows)
        return self._matrices[weight]
