"""Calls the actors for the front. Every call has a deadline, and an actor that fails one call has failed for good."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple, TypeVar

import msgspec

from llmsrv.backend import BackendError
from llmsrv.backend.remote import WorkerLostError
from llmsrv.cluster import actor_socket
from llmsrv.cluster.calls import Call, read_answer
from llmsrv.cluster.certificates import Authority
from llmsrv.cluster.child_pipe import NodeOrder, Reply, Request, Verb
from llmsrv.cluster.children import Child
from llmsrv.cluster.codec import MessageError, pack
from llmsrv.cluster.identity import Identity
from llmsrv.cluster.threads import Threads
from llmsrv.graph import Bytes

CALL_SECONDS = 300  # for a worker that still answers pings, as one with a hung GPU may

_TICK_SECONDS = 0.5
_RAY_STOPPED = "Ray stopped on the front"

T = TypeVar("T")


class _OpenCall(NamedTuple):
    future: Future[Any]
    actor: "Actor | None"
    seconds: float
    due: float


class ActorLink:
    """Starts Ray's driver, which may raise RayError, and keeps the deadlines of all calls to that driver's actors."""

    def __init__(self, order: NodeOrder) -> None:
        self._child = Child("ray_driver", order)
        _, self.node_id, self.address = self._child.started()
        self.threads = Threads()
        self._ended = threading.Event()
        self._actors: dict[int, Actor] = {}
        self._numbers = count()
        self._open: dict[int, _OpenCall] = {}
        self._sending = threading.Lock()
        self._ticks = 0.0  # seconds that this process has been awake, so that its own pauses are no one's fault
        self.threads.start("ray-answers", self._read)
        self.threads.start("ray-deadlines", self._enforce_deadlines)

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    def nodes(self) -> list[tuple[str, str, str]]:
        """Lists the id, address and host name of each living node."""
        return _read_json(self.ask("nodes", None, "", CALL_SECONDS / 10).result(), list[tuple[str, str, str]])

    def spawn(self, node_id: str, on_loss: Callable[[], None]) -> "Actor":
        actor = Actor(self, next(self._numbers), on_loss)
        self._actors[actor.number] = actor
        self._send(Request("spawn", actor.number, 0, node_id))
        return actor

    def ask(self, verb: Verb, actor: "Actor | None", argument: str, seconds: float) -> Future[bytes]:
        """Calls through Ray, whose links may be plain in a cluster of another's, so nothing secret goes this way."""
        number, future = self.expect(actor, seconds)
        if not future.done():
            self._send(Request(verb, actor.number if actor else None, number, argument))
        return future

    def expect(self, actor: "Actor | None", seconds: float) -> tuple[int, Future[Any]]:
        """Opens a call, and gives its number and its future, which fails unless `settle` comes in time."""
        number, future = next(self._numbers), Future[Any]()
        self._open[number] = _OpenCall(future, actor, seconds, self._ticks + seconds)
        if self.ended or (actor and actor.loss):
            self._fail(number, _RAY_STOPPED)
        return number, future

    def settle(self, number: int, answer: object) -> None:
        if call := self._open.pop(number, None):
            call.future.set_result(answer)

    def refuse(self, number: int, refusal: BackendError) -> None:
        """Fails a call that its actor refused. The actor's state is then unknown, so it counts as lost."""
        if call := self._open.pop(number, None):
            if call.actor:
                call.actor.lose(str(refusal))
            call.future.set_exception(refusal)

    def drop(self, actor: "Actor") -> None:
        self._actors.pop(actor.number, None)
        self._send(Request("kill", actor.number, 0, ""))
        for number, call in list(self._open.items()):
            if call.actor is actor:
                self._fail(number, "")

    def end(self) -> None:
        """Stops Ray's processes, loses every actor and fails every call."""
        self._ended.set()
        self._child.stop()
        for actor in list(self._actors.values()):
            actor.lose(_RAY_STOPPED)
        for number in list(self._open):
            self._fail(number, _RAY_STOPPED)

    def close(self) -> None:
        """Ends the link and waits for its threads, so none of those may call this."""
        self.end()
        self.threads.join()
        with self._sending:
            self._child.pipe.close()

    def _send(self, request: Request) -> None:
        try:
            with self._sending:
                self._child.pipe.send(request)
        except OSError:
            if not self.ended:
                self.end()

    def _fail(self, number: int, cause: str) -> None:
        if call := self._open.pop(number, None):
            if call.actor:
                call.actor.lose(cause)
            call.future.set_exception(WorkerLostError(call.actor.loss if call.actor else cause))

    def _read(self) -> None:
        with suppress(EOFError, OSError, MessageError):
            while True:
                number, cause, answer = self._child.pipe.receive(Reply)
                if cause is not None:
                    self._fail(number, cause)
                else:
                    self.settle(number, answer)
        self.end()

    def _enforce_deadlines(self) -> None:
        probe = self.ask("nodes", None, "", CALL_SECONDS / 10)
        while not self._ended.wait(_TICK_SECONDS):
            self._ticks += _TICK_SECONDS
            for number, call in list(self._open.items()):
                if call.due < self._ticks:
                    self._fail(number, f"it did not answer for {call.seconds:.0f} s")
            if probe.done() and probe.exception():
                self.end()  # Ray itself hangs, and a new link starts it afresh
            elif probe.done() and self._ticks % 5 == 0:
                probe = self.ask("nodes", None, "", CALL_SECONDS / 10)


class Actor:
    def __init__(self, link: ActorLink, number: int, on_loss: Callable[[], None]) -> None:
        self.number = number
        self.loss: str | None = None
        self._link = link
        self._on_loss = on_loss
        self._lost = Future[str]()
        self._sending = threading.Lock()
        self._unanswered: deque[tuple[int, type[Call[Any]]]] = deque()

    def connect(self, seconds: float) -> None:
        """Opens the actor's socket, which must come before the first call. It may raise WorkerLostError."""
        own = Authority().issue()
        answer = self._link.ask("listen", self, own.authority, seconds).result()
        host, port, theirs = _read_json(answer, tuple[str, int, str])
        try:
            self._socket = actor_socket.connect(host, port, own, theirs, seconds)
        except actor_socket.BROKEN as error:
            raise WorkerLostError(f"the front cannot reach {host}:{port} ({error}); let it reach any port") from error
        self._lost.add_done_callback(lambda _: self._socket.shut())
        self._link.threads.start("actor-answers", self._read)

    def ping(self, patience_seconds: float, seconds: float) -> Identity:
        """Gives the actor's versions, and has it end unless the next ping comes within `patience_seconds`."""
        return _read_json(self._link.ask("ping", self, str(patience_seconds), seconds).result(), Identity)

    def send(self, call: Call[T], seconds: float = CALL_SECONDS) -> Future[T]:
        """Sends a call. Calls run, and their futures end, in order. One that is refused ends with BackendError."""
        message = pack(call)
        number, future = self._link.expect(self, seconds)
        with self._sending, suppress(OSError):  # the reader meets the same error
            self._unanswered.append((number, type(call)))
            self._socket.send(message)
        return future

    def call(self, call: Call[T], seconds: float = CALL_SECONDS) -> T:
        return self.send(call, seconds).result()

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
        try:
            while True:
                self._settle_next(self._socket.receive())
        except MessageError as error:
            self.lose(str(error))
        except OSError:
            self.lose("its process ended")
        finally:
            with self._sending:
                self._socket.close()

    def _settle_next(self, message: Bytes) -> None:
        if not self._unanswered:
            raise MessageError("it sent an answer to no call")
        number, kind = self._unanswered.popleft()
        try:
            answer = read_answer(kind, message)
        except BackendError as refusal:
            self._link.refuse(number, refusal)
        else:
            self._link.settle(number, answer)


def _read_json(answer: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(answer, type=kind)
    except msgspec.DecodeError as error:
        raise WorkerLostError(f"its answer was unreadable ({error}); install the same llmsrv on both") from error
