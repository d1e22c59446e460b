"""The Runner protocol: a step is one lazy graph, evaluated once."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version

import mlx.core as mx
import numpy as np

from llmsrv.graph import Batch, Bytes, CacheKind, Device, Graph, Ints, RunnerOptions, Scores, StepResult, Want
from llmsrv.graph.bounds import Bounds
from llmsrv.graph.host import usable_cores
from llmsrv_mlx.backend import PRECISION_VARIABLE
from llmsrv_mlx.device import prepare
from llmsrv_mlx.pool import Pool
from llmsrv_mlx.program import Compiler
from llmsrv_mlx.recurrence import StatePool
from llmsrv_mlx.scores import Picks
from llmsrv_mlx.step import Step

log = logging.getLogger(__name__)

# Raise this with any change to the arithmetic, so that stored KV is recomputed and not mixed with new.
KERNEL_VERSION = 1


class MlxRunner:
    def __init__(self, graph: Graph, options: RunnerOptions, device: Device, half_precision: bool) -> None:
        precision = "f16" if half_precision else "f32"
        self.description = f"{device.name} ({device.description}), MLX in {precision}"
        self.numerics = f"mlx/{KERNEL_VERSION}/{version('mlx')}/{device.description}/{precision}"
        self._dtype = mx.float16 if half_precision else mx.float32
        self._may_overflow = half_precision
        self._bounds = Bounds(graph, options)
        self._full, windowed = Pool(graph, options, CacheKind.FULL), Pool(graph, options, CacheKind.WINDOW)
        states = StatePool(graph, options.states)
        self._pools: list[Pool | StatePool] = [self._full, windowed, states]
        prepare()
        with ThreadPoolExecutor(options.threads or usable_cores()) as workers:
            compiler = Compiler(graph, self._full.layers | windowed.layers, states, self._dtype, workers)
            *body, (head, _) = graph.blocks()
            self._body = [compiler.block(*each) for each in body]
            self._head = (compiler.block(head), compiler.block(head[:-1])) if head else None

    def start(self, batch: Batch) -> "_Pending":
        reach = self._bounds.check(batch)
        with self.guard():
            for kind, pool in zip(CacheKind, self._pools, strict=True):
                pool.reserve(reach[kind])
                if moves := [move for move in batch.moves if move.kind == kind]:
                    pool.move(moves)
            pending = self._build(batch) if batch.spans else _Pending(self)
            mx.async_eval(pending.arrays(), self._planes())  # type: ignore[no-untyped-call, unused-ignore]
        return pending

    def export_kv(self, cells: Ints, kind: CacheKind = CacheKind.FULL) -> Bytes:
        self._bounds.check_cells(cells, kind)
        return self._pools[kind].export_cells(cells)

    def import_kv(self, cells: Ints, data: Bytes, kind: CacheKind = CacheKind.FULL) -> None:
        self._bounds.check_cells(cells, kind, data)
        self._pools[kind].import_cells(cells, data)

    def release_pages(self, first: int) -> None:
        self._full.release(first)

    def _planes(self) -> list[mx.array]:
        return [plane for pool in self._pools for plane in pool.planes]

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            for pool in self._pools:
                pool.forget()
            raise

    def wait(self, arrays: list[mx.array]) -> None:
        with self.guard():
            mx.eval(arrays or self._planes())

    def note_overflow(self, wants: Sequence[Want], scores: Sequence[Scores]) -> None:
        if self._may_overflow and any(map(_is_all_nan, wants, scores)):
            self._may_overflow = False
            log.error(
                "the model gave no finite logit, which suggests that it overflows f16; set %s=f32", PRECISION_VARIABLE
            )

    def _build(self, batch: Batch) -> "_Pending":
        step = Step(batch)
        x = mx.array([]) if batch.hidden is None else mx.array(batch.hidden).astype(self._dtype)
        for block in self._body:
            x = block(x, step)
        pending = _Pending(self)
        if self._head is None:
            pending.hidden = x.astype(mx.float32)
            return pending
        to_logits, to_states = self._head
        if batch.wants:
            pending.picks = Picks(to_logits(x[mx.array([want.row for want in batch.wants])], step), batch.wants)
        if batch.state_rows:
            pending.states = to_states(x[mx.array(list(batch.state_rows))], step).astype(mx.float32)
        return pending


class _Pending:
    def __init__(self, runner: MlxRunner) -> None:
        self._runner = runner
        self.picks: Picks | None = None
        self.hidden: mx.array | None = None
        self.states: mx.array | None = None

    def arrays(self) -> list[mx.array]:
        picked = self.picks.arrays.values() if self.picks else ()
        return [array for array in (*picked, self.hidden, self.states) if array is not None]

    def collect(self) -> StepResult:
        self._runner.wait(self.arrays())
        scores = self.picks.scores() if self.picks else []
        self._runner.note_overflow(self.picks.wants if self.picks else (), scores)
        return StepResult(scores, *(None if each is None else np.array(each) for each in (self.hidden, self.states)))


def _is_all_nan(want: Want, scores: Scores) -> bool:
    is_empty = not scores.ids if scores.all_logits is None else scores.all_logits.max() == -np.inf
    return bool(is_empty and (want.allowed is None or want.allowed.any()))
