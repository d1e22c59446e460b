"""Admits workers to the front's own Ray cluster. Ray's refusals are obscure and one-sided, so ours come first."""

import ipaddress
import logging
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec

import llmsrv
from llmsrv.cluster import tls
from llmsrv.cluster.calls import StageOptions
from llmsrv.cluster.certificates import SALT_BYTES, Authority, token_authority
from llmsrv.cluster.child_pipe import NodeOrder
from llmsrv.cluster.control_socket import (
    BEAT_SECONDS,
    HANDSHAKE_SECONDS,
    WRONG_TOKEN,
    ControlSocket,
    ControlSocketError,
    Greeting,
    JoinAnswer,
    JoinRequest,
    Note,
)
from llmsrv.cluster.identity import mismatch
from llmsrv.cluster.node_sources import LOCAL, ClosedError, RestartingLink, WorkerNode, is_called
from llmsrv.cluster.threads import Threads

log = logging.getLogger("llmsrv.cluster")

_MOST_STRANGERS = 32  # connections that have not shown the token yet
_REPEAT_SECONDS = 60
_MOST_REFUSALS_LOGGED = 64  # in that time


class _RefusedError(Exception):
    pass


class RayKeys:
    """Holds the secrets of the front's own Ray. They are random, so its ports offer no way to guess at the token."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(32)
        self.authority = Authority()

    def head_order(self, address: str) -> NodeOrder:
        return NodeOrder(address, None, self.token, self.authority.issue(address))


class Admission:
    """Admits workers, and offers their nodes as a NodeSource. It owns the listener and the link."""

    def __init__(
        self,
        listener: socket.socket,
        ray: RestartingLink,
        ray_keys: RayKeys,
        names: Sequence[str],
        token: str,
        silence_seconds: float,
        local_options: StageOptions,
    ) -> None:
        self._listener = listener
        self._ray = ray
        self._names = names
        self._ray_keys = ray_keys
        salt = secrets.token_bytes(SALT_BYTES)
        own = token_authority(token, salt).issue()
        self._greeting = Greeting(salt.hex(), tls=True)
        self._tls = tls.context(own, own.authority, is_server=True)
        self._silence_seconds = silence_seconds
        self._local_options = local_options
        self._changed = threading.Condition()
        self._nodes: dict[int, WorkerNode | None] = {}  # None while the worker starts its node
        self._strangers = threading.Semaphore(_MOST_STRANGERS)
        self._refusals: dict[str, float] = {}
        self._controls: set[ControlSocket] = set()
        self._closed = False
        self._threads = Threads()
        listener.settimeout(BEAT_SECONDS)  # not every system wakes `accept` when the listener is shut
        self._threads.start("admission", self._accept)

    def node(self, worker: int) -> WorkerNode:
        if self._names[worker] == LOCAL:
            link = self._ray.current()
            return WorkerNode(link, link.node_id, self._local_options)
        with self._changed:
            while not (node := self._nodes.get(worker)) or node.ended:
                if self._closed:
                    raise ClosedError
                self._changed.wait()
            return node

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            for control in self._controls:
                control.shut()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._ray.close()
        self._threads.join()
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed:
            self._strangers.acquire()
            try:
                connection, (address, _) = self._listener.accept()
            except OSError:
                self._strangers.release()
                time.sleep(0.1)
                continue
            self._threads.start("control-socket", self._serve, connection, address)

    @contextmanager
    def _opened(self, connection: socket.socket) -> Iterator[ControlSocket]:
        """Gives a control socket that `close` will shut."""
        control = ControlSocket(connection)
        with self._changed:
            self._controls.add(control)
            if self._closed:
                control.shut()
        try:
            yield control
        finally:
            with self._changed:
                self._controls.remove(control)

    def _serve(self, connection: socket.socket, address: str) -> None:
        with connection, self._opened(connection) as control, suppress(ControlSocketError, OSError, ClosedError):
            try:
                request = self._greet(connection, control, address)
            finally:
                self._strangers.release()
            if not request:
                return
            try:
                options = self._check(request)
                worker = self._claim_name(address, request.host_name)
            except _RefusedError as refusal:
                self._report(address, str(refusal))
                control.send(JoinAnswer(str(refusal)))
                return
            self._stay_in_touch(control, worker, options, request.address)

    def _greet(self, connection: socket.socket, control: ControlSocket, address: str) -> JoinRequest | None:
        """Gives the first message of a worker that has the token. Any other is told why not, if it can be."""
        control.send(self._greeting)
        connection.settimeout(HANDSHAKE_SECONDS)
        is_plain = connection.recv(1, socket.MSG_PEEK) == b"{"
        connection.settimeout(BEAT_SECONDS)
        if is_plain:
            control.expect(dict)  # a socket that closes with unread bytes may lose what it sent last
            refusal = f"its llmsrv is too old to encrypt; install the front's, {llmsrv.__version__}, on both"
            self._report(address, refusal)
            control.send(JoinAnswer(refusal))
            return None
        try:
            control.start_tls(self._tls)
        except ssl.SSLError as error:
            if error.reason == "TLSV1_ALERT_UNKNOWN_CA":  # the worker checks first, and says so
                self._report(address, WRONG_TOKEN)
            return None
        return control.expect(JoinRequest)

    def _check(self, request: JoinRequest) -> StageOptions:
        if difference := mismatch(request.identity):
            raise _RefusedError(difference)
        try:
            ipaddress.ip_address(request.address)
            return msgspec.convert(request.options, StageOptions)
        except ValueError as error:
            raise _RefusedError(f"its options are unreadable ({error}); install the same llmsrv on both") from error

    def _claim_name(self, address: str, host_name: str) -> int:
        """Gives the index of a name in --rpc that means this machine, and that no other worker has."""
        addresses = [address, "127.0.0.1"] if address == self._listener.getsockname()[0] else [address]
        places = [
            at
            for at, name in enumerate(self._names)
            if name != LOCAL and any(is_called(name, each, host_name) for each in addresses)
        ]
        if not places:
            raise _RefusedError(f"--rpc names neither {address} nor {host_name[:64]!r}; add one of them on the front")
        with self._changed:
            for worker in places:
                if worker not in self._nodes:
                    self._nodes[worker] = None
                    return worker
        raise _RefusedError("its machine has a worker already; name a machine in --rpc once for each of its workers")

    def _stay_in_touch(self, control: ControlSocket, worker: int, options: StageOptions, address: str) -> None:
        def tell(text: str) -> None:
            with suppress(ControlSocketError):
                control.send(Note(text))

        node, cause = None, "Ray stopped on the front"
        try:
            link = self._ray.current()
            credentials = self._ray_keys.authority.issue(address)
            control.send(JoinAnswer(None, link.address, self._ray_keys.token, credentials, self._silence_seconds))
            while not link.ended:
                if note := control.receive(Note, self._silence_seconds):
                    with self._changed:
                        node = self._nodes[worker] = WorkerNode(link, note.text, options, tell, control.shut)
                        self._changed.notify_all()
                else:
                    control.send()
        except ControlSocketError as error:
            cause = str(error)
        finally:
            with self._changed:
                del self._nodes[worker]
            if node:
                node.end(cause)

    def _report(self, address: str, cause: str) -> None:
        """Logs a refusal at most once a minute, since a refused worker tries again every second."""
        now, refusal = time.monotonic(), f"refused a worker at {address}: {cause}"
        with self._changed:
            self._refusals = {text: at for text, at in self._refusals.items() if now - at < _REPEAT_SECONDS}
            if refusal not in self._refusals and len(self._refusals) < _MOST_REFUSALS_LOGGED:
                self._refusals[refusal] = now
                log.warning("%s", refusal)
