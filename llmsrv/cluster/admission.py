"""Admits workers to the front's own Ray cluster. Ray's refusals are obscure and one-sided, so ours come first."""

import ipaddress
import logging
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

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
    Answer,
    Greeting,
    Knock,
    Line,
    LineError,
    Note,
)
from llmsrv.cluster.identity import mismatch
from llmsrv.cluster.node_sources import LOCAL, Ray, Site, is_called

log = logging.getLogger("llmsrv.cluster")

_MOST_STRANGERS = 32  # connections that have not shown the token yet
_REPEAT_SECONDS = 60
_MOST_REFUSALS_LOGGED = 64  # in that time


class _RefusedError(Exception):
    pass


class RayKeys:
    """The secrets of the front's own Ray. They are random, so its ports offer no way to guess at the token."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(32)
        self.authority = Authority()

    def head_order(self, address: str) -> NodeOrder:
        return NodeOrder(address, None, self.token, self.authority.issue(address))


class Door:
    def __init__(
        self,
        listener: socket.socket,
        ray: Ray,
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
        self._sites: dict[int, Site | None] = {}  # None while the worker starts its node
        self._strangers = threading.Semaphore(_MOST_STRANGERS)
        self._refusals: dict[str, float] = {}
        threading.Thread(target=self._accept, name="door", daemon=True).start()

    def site(self, worker: int) -> Site:
        if self._names[worker] == LOCAL:
            link = self._ray.link()
            return Site(link, link.node_id, self._local_options)
        with self._changed:
            while not (site := self._sites.get(worker)) or site.ended:
                self._changed.wait()
            return site

    def _accept(self) -> None:
        while True:
            self._strangers.acquire()
            try:
                connection, (address, _) = self._listener.accept()
            except OSError:
                self._strangers.release()
                time.sleep(0.1)
                continue
            threading.Thread(target=self._meet, args=(connection, address), daemon=True).start()

    def _meet(self, connection: socket.socket, address: str) -> None:
        line = Line(connection)
        with connection, suppress(LineError, OSError):
            try:
                knock = self._greet(connection, line, address)
            finally:
                self._strangers.release()
            if not knock:
                return
            try:
                options = self._check(knock)
                worker = self._seat(address, knock.host_name)
            except _RefusedError as refusal:
                self._report(address, str(refusal))
                line.send(Answer(str(refusal)))
                return
            self._keep(line, worker, options, knock.address)

    def _greet(self, connection: socket.socket, line: Line, address: str) -> Knock | None:
        """Gives the first message of a worker that has the token. Any other is told why not, if it can be."""
        line.send(self._greeting)
        connection.settimeout(HANDSHAKE_SECONDS)
        is_plain = connection.recv(1, socket.MSG_PEEK) == b"{"
        connection.settimeout(BEAT_SECONDS)
        if is_plain:
            line.expect(dict)  # a socket that closes with unread bytes may lose what it sent last
            refusal = f"its llmsrv is too old to encrypt; install the front's, {llmsrv.__version__}, on both"
            self._report(address, refusal)
            line.send(Answer(refusal))
            return None
        try:
            line.start_tls(self._tls)
        except ssl.SSLError as error:
            if error.reason == "TLSV1_ALERT_UNKNOWN_CA":  # the worker checks first, and says so
                self._report(address, WRONG_TOKEN)
            return None
        return line.expect(Knock)

    def _check(self, knock: Knock) -> StageOptions:
        if difference := mismatch(knock.identity):
            raise _RefusedError(difference)
        try:
            ipaddress.ip_address(knock.address)
            return msgspec.convert(knock.options, StageOptions)
        except ValueError as error:
            raise _RefusedError(f"its options are unreadable ({error}); install the same llmsrv on both") from error

    def _seat(self, address: str, host_name: str) -> int:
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
                if worker not in self._sites:
                    self._sites[worker] = None
                    return worker
        raise _RefusedError("its machine has a worker already; name a machine in --rpc once for each of its workers")

    def _keep(self, line: Line, worker: int, options: StageOptions, address: str) -> None:
        def tell(text: str) -> None:
            with suppress(LineError):
                line.send(Note(text))

        site, cause = None, "Ray stopped on the front"
        try:
            link = self._ray.link()
            credentials = self._ray_keys.authority.issue(address)
            line.send(Answer(None, link.address, self._ray_keys.token, credentials, self._silence_seconds))
            while not link.ended:
                if note := line.receive(Note, self._silence_seconds):
                    with self._changed:
                        site = self._sites[worker] = Site(link, note.text, options, tell, line.close)
                        self._changed.notify_all()
                else:
                    line.send()
        except LineError as error:
            cause = str(error)
        finally:
            with self._changed:
                del self._sites[worker]
            if site:
                site.end(cause)

    def _report(self, address: str, cause: str) -> None:
        """A refused worker tries again every second."""
        now, refusal = time.monotonic(), f"refused a worker at {address}: {cause}"
        with self._changed:
            self._refusals = {text: at for text, at in self._refusals.items() if now - at < _REPEAT_SECONDS}
            if refusal not in self._refusals and len(self._refusals) < _MOST_REFUSALS_LOGGED:
                self._refusals[refusal] = now
                log.warning("%s", refusal)
