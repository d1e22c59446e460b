"""The Runner protocol: a step is one lazy graph, evaluated once."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version

import mlx.core as mx
import numpy as np

from llmsrv.graph import Batch, Bytes, Device, Graph, Ints, RunnerOptions, Scores, StepResult, Want
from llmsrv.graph.bounds import Bounds
from llmsrv.graph.host import usable_cores
from llmsrv_mlx.backend import PRECISION_VARIABLE
from llmsrv_mlx.device import prepare
from llmsrv_mlx.pool import Pool
from llmsrv_mlx.program import Compiler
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
        self._pool = Pool(graph, options)
        prepare()
        with ThreadPoolExecutor(options.threads or usable_cores()) as workers:
            compiler, stores = Compiler(self._dtype, workers), iter(self._pool.layers)
            self._body = [compiler.block(graph.embed)] + [
                compiler.block(layer.ops, next(stores), layer.cache.window)
                if layer.cache
                else compiler.block(layer.ops)
                for layer in graph.layers
            ]
            self._head = (compiler.block(graph.head), compiler.block(graph.head[:-1])) if graph.head else None

    def start(self, batch: Batch) -> "_Pending":
        reach = self._bounds.check(batch)
        with self.guard():
            self._pool.reserve(reach)
            if batch.moves:
                self._pool.move(batch.moves)
            pending = self._build(batch) if batch.spans else _Pending(self)
            mx.async_eval(pending.arrays(), self._pool.planes())  # type: ignore[no-untyped-call, unused-ignore]
        return pending

    def export_kv(self, cells: Ints) -> Bytes:
        self._bounds.check_cells(cells)
        return self._pool.export_cells(cells)

    def import_kv(self, cells: Ints, data: Bytes) -> None:
        self._bounds.check_cells(cells, data)
        self._pool.import_cells(cells, data)

    def release_pages(self, first: int) -> None:
        self._pool.release(first)

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._pool.forget()
            raise

    def wait(self, arrays: list[mx.array]) -> None:
        with self.guard():
            mx.eval(arrays or self._pool.planes())

    def note_overflow(self, wants: Sequence[Want], scores: Sequence[Scores]) -> None:
        if self._may_overflow and any(map(_is_all_nan, wants, scores)):
            self._may_overflow = False
            log.error(
                "the model gave no finite logit, which suggests that it overflows f16; set %s=f32", PRECISION_VARIABLE
            )

    def _build(self, batch: Batch) -> "_Pending":
        step = Step(batch)
        x = step.tokens if batch.hidden is None else mx.array(batch.hidden).astype(self._dtype)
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
