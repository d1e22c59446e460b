"""The workers of one layout, in the order of their layers. Once one is lost, every call fails."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from llmsrv.backend import BackendError, Batch, PendingStep, StepResult
from llmsrv.backend.pipeline import joint_numerics
from llmsrv.backend.remote import WorkerLostError
from llmsrv.cluster import calls
from llmsrv.cluster.codec import pack
from llmsrv.cluster.member import Post
from llmsrv.graph import Bytes, CacheKind, Graph, Ints, KvFormat

# Makes a call from a worker's place in the chain and the answers of those before it.
CallFor = Callable[[int, list[Any]], calls.Call[Any]]


@dataclass(frozen=True)
class _Step:
    answers: Future[list[Any]]
    posts: Sequence[Post]

    def collect(self) -> StepResult:
        answers = self.answers.result()
        for post, (_, seconds) in zip(self.posts, answers, strict=True):
            post.member.busy_seconds += seconds
        result: StepResult = answers[-1][0]
        return result


class Chain:
    """Every call visits each worker in turn, and none overtakes another. So all workers see one order, and each can
    work on another step.
    """

    def __init__(self, posts: Sequence[Post], graph: Graph, kv_format: KvFormat) -> None:
        self.posts = tuple(posts)
        self.numerics = joint_numerics([(post.numerics, len(post.layers)) for post in posts])
        self.retired = False  # its workers are to hold other layers
        self._newest: Future[list[Any]] | None = None
        self._used_at = time.monotonic()
        self._cell_bytes = [kv_format.sizes(graph.layer_range(post.layers.start, post.layers.stop)) for post in posts]

    @property
    def broken(self) -> bool:
        return self.retired or any(post.actor.loss for post in self.posts)

    @property
    def idle_seconds(self) -> float:
        return 0 if self._newest and not self._newest.done() else time.monotonic() - self._used_at

    def start(self, batch: Batch) -> PendingStep:
        # Packed now, since the caller goes on to change its page tables and masks.
        early, last = (
            np.frombuffer(pack(each), np.uint8)
            for each in (replace(batch, logits_requests=(), last_hidden_rows=()), batch)
        )

        def call_for(at: int, answers: list[Any]) -> calls.Step:
            return calls.Step(last if at == len(self.posts) - 1 else early, answers[-1][0].hidden if answers else None)

        return _Step(self._visit(call_for), self.posts)

    def export_kv(self, cells: Ints, kind: CacheKind) -> Bytes:
        data: Bytes = np.concatenate(self._visit(lambda at, _: calls.ExportKv(cells, kind)).result(), axis=1)
        return data

    def import_kv(self, cells: Ints, data: Bytes, kind: CacheKind) -> None:
        *cuts, width = accumulate(sizes[kind] for sizes in self._cell_bytes)
        if data.shape != (len(cells), width):
            raise ValueError("the KV data does not match its cells")
        parts = np.split(data, cuts, axis=1)
        self._visit(lambda at, _: calls.ImportKv(cells, parts[at], kind)).result()

    def release_pages(self, first: int) -> None:
        self._visit(lambda at, _: calls.ReleasePages(first))

    def _visit(self, call_for: CallFor) -> Future[list[Any]]:
        done = self._newest = Future[list[Any]]()
        self._go_on(call_for, [], done, None)
        return done

    def _go_on(self, call_for: CallFor, answers: list[Any], done: Future[list[Any]], last: Future[Any] | None) -> None:
        post = self.posts[len(answers)]
        try:
            if last:
                answers.append(last.result())
            if self.broken:
                raise WorkerLostError("another worker was lost")
            if len(answers) == len(self.posts):
                self._used_at = time.monotonic()
                return done.set_result(answers)
            post = self.posts[len(answers)]
            call = post.actor.send(call_for(len(answers), answers))
        except (WorkerLostError, BackendError) as error:
            return done.set_exception(WorkerLostError(f"{post.member.name}: {error}"))
        except Exception as error:  # in a callback it would be swallowed, and the caller would wait for ever
            post.actor.lose(f"a call to it failed ({error!r})")
            return done.set_exception(WorkerLostError(f"{post.member.name}: {error!r}"))
        return call.add_done_callback(partial(self._go_on, call_for, answers, done))
