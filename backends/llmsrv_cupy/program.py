"""Turns instructions into launches."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import assert_never

from llmsrv.graph import INPUT, Act, Add, Graph, Norm, Rope, Rows
from llmsrv_cupy.buffers import Buffers, Value
from llmsrv_cupy.device import NULL, THREADS, Gpu, Kernel, Launch, Pointer
from llmsrv_cupy.lower import Attend, Instruction, Lowered, Project, Select, reads, writes
from llmsrv_cupy.passes import EVERYTHING, PASS_ROWS, SLOTS, Layout, Pattern
from llmsrv_cupy.pool import Pool, Rates
from llmsrv_cupy.scores import OUTPUT_ROWS
from llmsrv_cupy.sources import Module
from llmsrv_cupy.weights import BLOCK, GROUP_BLOCKS, Form, Matrix, Weights, ceil_div, input_form, typed_module

ROWWISE = Module("rowwise.cu")

Launcher = Callable[[Pointer, int], Launch]  # from the table and the padded number of rows


class Program:
    """`body`, `states` and `logits` are the launchers of the three stretches that a pass may run, in that order."""

    def __init__(self, gpu: Gpu, graph: Graph, lowered: Lowered, weights: Weights, pool: Pool, rates: Rates) -> None:
        self._gpu, self._weights, self._pool, self._rates = gpu, weights, pool, rates
        self._caches = graph.caches
        self._buffers = Buffers(gpu)
        self._capacity = PASS_ROWS
        self._launchers: list[Launcher] = []
        self.patterns: list[Pattern] = []
        self.values: dict[str, Value] = {}

        # The tail may run several times on one body, so what it selects from must last.
        self._lasting = {lowered.result, lowered.states, *(op.x for op in lowered.tail if isinstance(op, Select))}
        self._last_reader = {name: op for op in lowered.instructions for name in (*writes(op), *reads(op))}
        self._forms: dict[str, list[Form]] = defaultdict(list)
        self._read_as_floats = set(self._lasting)
        for op in lowered.instructions:
            if isinstance(op, Project):
                self._forms[op.x].append(input_form(Matrix.of(op).kind, gpu.target))
            self._read_as_floats.update(reads(op)[1:] if isinstance(op, Project) else reads(op))

        if not graph.embed:
            self._dense(INPUT, graph.width)
        self.body = self._emit_all(lowered.body)
        self._capacity = OUTPUT_ROWS
        self.states = self._emit_all(lowered.tail[:-1])
        self.logits = self._emit_all(lowered.tail[-1:])

    def _emit_all(self, ops: list[Instruction]) -> list[Launcher]:
        self._launchers = []
        for op in ops:
            self._emit(op)
            for name in (*reads(op), *writes(op)):
                if self._last_reader[name] is op and name not in self._lasting:
                    self._buffers.release(name)
        return self._launchers

    def _emit(self, op: Instruction) -> None:
        match op:
            case Project():
                self._project(op)
            case Attend():
                self._attend(op)
            case Norm():
                self._norm(op)
            case Rows():
                self._look_up(op)
            case Select():
                self._rowwise("select_rows", op.x, op.out, lambda table, rows: (table,))
            case Rope():
                turn = op.rotation.head_size, *self._rates[op.rotation]
                self._rowwise("rope", op.x, op.out, lambda table, rows: (*turn, table + 4 * Layout(rows).positions))
            case Act():
                up = self.values[op.up].view
                self._rowwise("silu_times", op.gate, op.out, lambda table, rows: up)
            case Add():
                other = self.values[op.b].view
                self._rowwise("add", op.a, op.out, lambda table, rows: other)
            case _:
                assert_never(op)

    def _dense(self, name: str, width: int) -> Pointer:
        self.values[name] = Value(width, self._buffers.take(4 * self._capacity * width, [name]), width)
        return self.values[name].floats

    def _new_form(self, name: str, form: Form) -> Pointer:
        value = self.values[name]
        value.staged[form] = self._buffers.take(form.staged_bytes(self._capacity, value.width), [name])
        return value.staged[form]

    def _fused_output(self, name: str, width: int) -> tuple[Pointer, Form, Pointer]:
        """For a kernel that can write floats and one staged form, and skips whichever nothing reads."""
        forms = self._forms[name]
        self.values[name] = Value(width)
        floats = self._dense(name, width) if name in self._read_as_floats or len(set(forms)) > 1 else NULL
        return (floats, forms[0], self._new_form(name, forms[0])) if forms else (floats, Form.NONE, NULL)

    def _staged(self, name: str, form: Form) -> Pointer:
        x = self.values[name]
        if form not in x.staged:
            kernel, arguments = self._gpu.kernel(ROWWISE, "stage_rows"), (form, self._new_form(name, form))
            self._launchers.append(
                lambda table, rows: kernel.over(_by_column(rows, x.width), *x.view, x.width, *arguments)
            )
        return x.staged[form]

    def _rowwise(self, name: str, first: str, out: str, more: Callable[[Pointer, int], tuple[int, ...]]) -> None:
        kernel, x = self._gpu.kernel(ROWWISE, name), self.values[first]
        target = self._dense(out, x.width)
        self._launchers.append(
            lambda table, rows: kernel.over(_by_column(rows, x.width), *x.view, x.width, *more(table, rows), target)
        )

    def _look_up(self, op: Rows) -> None:
        kernel = self._gpu.kernel(typed_module("weights.cu", op.table.type), "look_up")
        matrix, width = self._weights[Matrix.of(op)], op.table.columns
        out = self._dense(op.out, width)
        self._launchers.append(
            lambda table, rows: kernel.over((rows, ceil_div(width, 8 * THREADS)), matrix, width, table, out)
        )

    def _norm(self, op: Norm) -> None:
        kernel, x = self._gpu.kernel(ROWWISE, "rms_norm"), self.values[op.x]
        arguments = *x.view, x.width, self._weights[op.weight], float(op.epsilon), *self._fused_output(op.out, x.width)
        blocks = 2 * self._gpu.card.multiprocessors

        def launcher(table: Pointer, rows: int) -> Launch:
            return kernel.over((rows, min(ceil_div(x.width, THREADS), ceil_div(blocks, rows))), *arguments)

        self._launchers.append(launcher)

    def _project(self, op: Project) -> None:
        matrix = Matrix.of(op)
        form = input_form(matrix.kind, self._gpu.target)
        staged = self._staged(op.x, form)
        residual = self.values[op.residual].view if op.residual else (NULL, 0)
        out = self._buffers.take(4 * self._capacity * matrix.outputs, op.outs)
        for part, name in enumerate(op.outs):
            self.values[name] = Value(matrix.parts[part].rows, out + 4 * matrix.placement(part)[1], matrix.outputs)
        head = self._weights[matrix], matrix.outputs, matrix.blocks, op.gated, self._weights.bias(op), staged
        shape_for = _matmul_shapes(self._gpu, matrix, form)

        def launcher(table: Pointer, rows: int) -> Launch:
            kernel, grid, threads = shape_for(rows)
            return kernel.over(grid, *head, rows, *residual, out, threads=threads)

        self._launchers.append(launcher)

    def _attend(self, op: Attend) -> None:
        cache, gpu = self._caches[op.cache], self._gpu
        pattern = Pattern(op.heads // cache.kv_heads, min(cache.window or EVERYTHING, EVERYTHING))
        if pattern not in self.patterns:
            self.patterns.append(pattern)
        index = self.patterns.index(pattern)
        module = self._pool.attention_module(op.cache)
        prepare, attend, merge = (gpu.kernel(module, name) for name in ("prepare", "attend", "merge"))

        row_bytes = 4 * op.heads * ceil_div(cache.head_size, BLOCK) * BLOCK
        sizes = PASS_ROWS * row_bytes, SLOTS * row_bytes, SLOTS * op.heads * 8
        queries, *partials = (self._buffers.take(size, ["attention"]) for size in sizes)
        width = op.heads * cache.head_size
        out = self._fused_output(op.out, width)
        self._buffers.release("attention")

        q = *self.values[op.q].view, *self._rates[op.q_rotation]
        k = *self.values[op.k].view, *self._rates[op.k_rotation]
        inputs = *q, *k, *self.values[op.v].view, op.heads, cache.kv_heads, op.scale * math.log2(math.e)
        stores = queries, *self._pool.keys_and_values(op.cache)
        head_blocks = ceil_div(op.heads + 2 * cache.kv_heads, THREADS // 32)
        item_blocks = ceil_div(8 * gpu.card.multiprocessors, cache.kv_heads)

        def prepare_launcher(table: Pointer, rows: int) -> Launch:
            places = table + 4 * Layout(rows).positions, table + 4 * Layout(rows).cells
            return prepare.over((rows, head_blocks), *inputs, *places, *stores)

        def attend_launcher(table: Pointer, rows: int) -> Launch:
            grid, plan = (cache.kv_heads, item_blocks), table + 4 * Layout(rows).plan(index)
            return attend.over(grid, *stores, op.heads, pattern.window, table, plan, *partials, threads=128)

        def merge_launcher(table: Pointer, rows: int) -> Launch:
            return merge.over(_by_column(rows, width), *partials, table + 4 * Layout(rows).slots(index), op.heads, *out)

        self._launchers += prepare_launcher, attend_launcher, merge_launcher


def _by_column(rows: int, width: int) -> tuple[int, int]:
    return rows, ceil_div(width, THREADS)


def _matmul_shapes(gpu: Gpu, matrix: Matrix, form: Form) -> Callable[[int], tuple[Kernel, tuple[int, ...], int]]:
    """Chooses kernel, grid and threads by the number of rows. All choices give the same bits."""
    few, many = typed_module("matvec.cu", matrix.kind), typed_module("matmul.cu", matrix.kind)
    # Halves round as the tensor cores do, so even one token must go through those.
    matvecs = {} if form is Form.HALVES else {most: gpu.kernel(few, f"matvec_{most}") for most in (1, 4)}
    split_8, split_32, wide = (gpu.kernel(many, f"matmul_{name}") for name in ("8", "32", "wide"))
    groups = ceil_div(matrix.blocks, GROUP_BLOCKS)
    slices = ceil_div(groups, ceil_div(groups, 16))  # so that the rounds are equally full
    enough = 2 * gpu.card.multiprocessors

    def shape(rows: int) -> tuple[Kernel, tuple[int, ...], int]:
        for most, kernel in matvecs.items():
            if rows <= most:
                return kernel, (matrix.strips,), 32 * ceil_div(slices, 2)
        if rows <= 16:
            return split_8, (ceil_div(rows, 8), matrix.strips), THREADS
        grid = ceil_div(rows, 64), ceil_div(matrix.strips, 4)
        if math.prod(grid) >= enough:
            return wide, grid, 128
        return split_32, (ceil_div(rows, 32), ceil_div(matrix.strips, 2)), THREADS

    return shape
