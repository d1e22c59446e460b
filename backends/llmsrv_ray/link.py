"""The front's way to its actors. Every call has a deadline, and an actor that fails one call has failed for good."""

import pickle
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from llmsrv.graph import BackendError
from llmsrv.graph.remote import WorkerLostError
from llmsrv_ray import conduit
from llmsrv_ray.children import Child, NodeOrder

CALL_SECONDS = 300  # for a worker that still answers pings, as one with a hung GPU may

_TICK_SECONDS = 0.5


class _Open(NamedTuple):
    future: Future[Any]
    actor: "Actor | None"
    seconds: float
    due: float


class Link:
    """It may raise RayError as it starts."""

    def __init__(self, order: NodeOrder) -> None:
        self._child = Child("relay", order)
        self.address, self.node_id = self._child.started()
        self.ended = False
        self._numbers = count()
        self._open: dict[int, _Open] = {}
        self._sending = threading.Lock()
        self._ticks = 0.0  # seconds that this process has been awake, so that its own pauses are no one's fault
        threading.Thread(target=self._read, name="ray-answers", daemon=True).start()
        threading.Thread(target=self._enforce_deadlines, name="ray-deadlines", daemon=True).start()

    def nodes(self) -> list[tuple[str, str, str]]:
        """The id, address and host name of each living one."""
        found: list[tuple[str, str, str]] = self.ask("nodes", None, None, CALL_SECONDS / 10).result()
        return found

    def spawn(self, node_id: str, on_loss: Callable[[], None]) -> "Actor":
        actor = Actor(self, next(self._numbers), on_loss)
        self._send("spawn", actor.number, 0, node_id)
        return actor

    def ask(self, verb: str, actor: "Actor | None", message: bytes | None, seconds: float) -> Future[Any]:
        """Through Ray."""
        number, future = self.expect(actor, seconds)
        if not future.done():
            self._send(verb, actor and actor.number, number, message)
        return future

    def expect(self, actor: "Actor | None", seconds: float) -> tuple[int, Future[Any]]:
        """A call's number, and its future, which fails unless `settle` comes in time."""
        number, future = next(self._numbers), Future[Any]()
        self._open[number] = _Open(future, actor, seconds, self._ticks + seconds)
        if self.ended or (actor and actor.loss):
            self._fail(number, "Ray stopped on the front")
        return number, future

    def settle(self, number: int, answer: object) -> None:
        if call := self._open.pop(number, None):
            call.future.set_result(answer)

    def drop(self, actor: "Actor") -> None:
        self._send("kill", actor.number, 0, None)
        for number, call in list(self._open.items()):
            if call.actor is actor:
                self._fail(number, "")

    def end(self) -> None:
        self.ended = True
        self._child.stop()
        for number in list(self._open):
            self._fail(number, "Ray stopped on the front")

    def _send(self, *message: object) -> None:
        try:
            with self._sending:
                self._child.pipe.send(message)
        except OSError:
            if not self.ended:
                self.end()

    def _fail(self, number: int, cause: str) -> None:
        if call := self._open.pop(number, None):
            if call.actor:
                call.actor.lose(cause)
            call.future.set_exception(WorkerLostError(call.actor.loss if call.actor else cause))

    def _read(self) -> None:
        with suppress(EOFError, OSError, TypeError):
            while True:
                number, cause, answer = self._child.pipe.recv()
                if cause is not None:
                    self._fail(number, cause)
                else:
                    self.settle(number, answer)
        self.end()

    def _enforce_deadlines(self) -> None:
        pulse = self.ask("nodes", None, None, CALL_SECONDS / 10)
        while not self.ended:
            time.sleep(_TICK_SECONDS)
            self._ticks += _TICK_SECONDS
            for number, call in list(self._open.items()):
                if call.due < self._ticks:
                    self._fail(number, f"it did not answer for {call.seconds:.0f} s")
            if pulse.done() and pulse.exception():
                self.end()  # Ray itself hangs, and a new link starts it afresh
            elif pulse.done() and self._ticks % 5 == 0:
                pulse = self.ask("nodes", None, None, CALL_SECONDS / 10)


class Actor:
    def __init__(self, link: Link, number: int, on_loss: Callable[[], None]) -> None:
        self.number = number
        self.loss: str | None = None
        self._link = link
        self._on_loss = on_loss
        self._lost = Future[str]()
        self._sending = threading.Lock()
        self._unanswered: deque[int] = deque()

    def connect(self, seconds: float) -> None:
        """Before the first call. May raise WorkerLostError."""
        key = secrets.token_bytes(32)
        host, port = self._link.ask("listen", self, key, seconds).result()
        try:
            self._conduit = conduit.connect(host, port, key, round(seconds))
        except conduit.BROKEN as error:
            raise WorkerLostError(f"the front cannot reach {host}:{port} ({error}); let it reach any port") from error
        self._lost.add_done_callback(lambda _: conduit.shut(self._conduit))
        threading.Thread(target=self._read, name="answers", daemon=True).start()

    def ping(self, message: bytes, seconds: float) -> bytes:
        answer: bytes = self._link.ask("ping", self, message, seconds).result()
        return answer

    def send(self, method: str, *arguments: object, seconds: float = CALL_SECONDS) -> Future[bytes]:
        """Calls run in order, and their futures end in order. `unpack` reads an answer."""
        message = pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)
        number, future = self._link.expect(self, seconds)
        with self._sending, suppress(OSError):  # the reader meets the same error
            self._unanswered.append(number)
            self._conduit.send_bytes(message)
        return future

    def unpack(self, answer: bytes) -> Any:
        """Raises BackendError with what the worker refused. Its state is then unknown, so it counts as lost."""
        refusal, value = pickle.loads(answer)
        if refusal is not None:
            self.lose(refusal)
            raise BackendError(refusal)
        return value

    def call(self, method: str, *arguments: object, seconds: float = CALL_SECONDS) -> Any:
        return self.unpack(self.send(method, *arguments, seconds=seconds).result())

    def lose(self, cause: str) -> None:
        """Ends its process and fails its calls. The first cause stands."""
        with suppress(InvalidStateError):
            self._lost.set_result(cause)
            self.loss = cause
            self._on_loss()
            self._link.drop(self)

    def wait_for_loss(self, seconds: float) -> None:
        with suppress(TimeoutError):
            self._lost.result(seconds)

    def _read(self) -> None:
        with suppress(*conduit.BROKEN):
            while True:
                answer = self._conduit.recv_bytes()
                self._link.settle(self._unanswered.popleft(), answer)
        self.lose("its process ended")
