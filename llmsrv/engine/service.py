"""Runs the engine on its own thread, and lets the event loop talk to it. No thread is spent per request."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from llmsrv.engine.core import Deliveries, Engine, EngineSettings
from llmsrv.engine.draft_model import DraftModel
from llmsrv.engine.reply import Reply
from llmsrv.engine.request import Request, Vocabulary
from llmsrv.engine.scheduler import SlotTask
from llmsrv.engine.sequence import Listener, Sequence
from llmsrv.errors import ServerError, UnavailableError
from llmsrv.graph import Runner
from llmsrv.kv.disk import DiskTier
from llmsrv.kv.slots import Slot
from llmsrv.kv.stored import StoredKv

log = logging.getLogger(__name__)

_READER_THREADS = 2

T = TypeVar("T")


class EngineService:
    """Made on the event loop's thread, where all but `call` and `call_on_slot` must be used."""

    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary,
        settings: EngineSettings,
        disk: DiskTier | None,
        queue_limit: int,
        draft_model: DraftModel | None = None,
    ) -> None:
        self.engine = Engine(
            runner,
            vocabulary,
            settings,
            disk,
            deliver=self._deliver,
            background=self._in_background,
            draft_model=draft_model,
        )
        self._readers = ThreadPoolExecutor(_READER_THREADS, "kv-reader")
        self.open: dict[int, Sequence] = {}  # requests that have not finished or been given up
        self._queue_limit = queue_limit
        self._loop = asyncio.get_running_loop()
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.refusal: str | None = None  # it is stopping
        if self.engine.remote:
            self.engine.remote.on_change(lambda: self._inbox.put(lambda: None))
        threading.Thread(target=self._serve, name="engine", daemon=True).start()

    def check_workers(self) -> None:
        if self.engine.remote and (outage := self.engine.remote.outage):
            raise UnavailableError(outage)

    def check_room(self) -> None:
        if self.refusal:
            raise UnavailableError(self.refusal)
        if len(self.open) >= self.engine.settings.slots + self._queue_limit:
            raise UnavailableError("the queue is full; try again, or raise -np or --queue-limit")

    def submit(self, requests: list[Request], stored: StoredKv | None = None) -> Reply:
        """The requests are taken or refused together."""
        self.check_room()
        self.check_workers()
        for request in requests:
            if request.choice == 0:
                self.engine.check(request)
        return Reply(requests, partial(self._start, stored=stored), self._stop, self.engine.settings.slots)

    def _start(self, request: Request, listener: Listener, stored: StoredKv | None) -> Sequence:
        sequence = self.engine.prepare(request, listener)
        sequence.stored = stored
        self.open[sequence.id] = sequence
        self._inbox.put(lambda: self.engine.scheduler.enqueue(sequence))
        return sequence

    def _stop(self, sequence: Sequence) -> None:
        del self.open[sequence.id]
        self._inbox.put(lambda: self.engine.cancel(sequence))

    def call(self, function: Callable[[Engine], T]) -> Future[T]:
        """Runs a function on the engine thread, between two steps."""
        future: Future[T] = Future()
        self._inbox.put(lambda: _resolve(future, lambda: function(self.engine)))
        return future

    def call_on_slot(self, number: int, function: Callable[[Slot], T]) -> Future[T]:
        """The same, once the slot is idle and earlier work for it is done."""
        self.engine.check_slot(number)
        self.check_room()
        future: Future[T] = Future()
        task = SlotTask(number, lambda slot: _resolve(future, lambda: function(slot)))
        self._inbox.put(lambda: self.engine.scheduler.enqueue(task))
        return future

    def refuse_new(self, reason: str) -> None:
        self.refusal = reason

    def fail_open(self, error: Exception) -> None:
        for sequence in self.open.values():
            self._inbox.put(partial(self.engine.fail, sequence, error))

    async def flush_disk(self) -> None:
        if self.engine.disk:
            await asyncio.wrap_future(self.engine.disk.flushed())

    def _serve(self) -> None:
        busy = False
        while True:
            try:
                # A bounded number of messages, so that a flood of them cannot hold up the streams.
                for _ in range(self._inbox.qsize() or not busy):
                    self._inbox.get()()
                busy = self.engine.step()
            except Exception:
                log.exception("the engine hit a fault of its own and was reset; please report this")
                self.engine.abandon(ServerError("the server hit an internal fault; send the request again"))
                busy = True

    def _in_background(self, job: Callable[[], Callable[[], None]]) -> None:
        self._readers.submit(lambda: self._inbox.put(job()))

    def _deliver(self, deliveries: Deliveries) -> None:
        self._loop.call_soon_threadsafe(_hand_over, deliveries)


def _hand_over(deliveries: Deliveries) -> None:
    for listener, event in deliveries:
        listener(event)


def _resolve(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
