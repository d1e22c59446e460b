"""Admits workers to the front's own Ray cluster. Ray's refusals are obscure and one-sided, so ours come first."""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from llmsrv_ray.hub import LOCAL, Ray, Site, is_called
from llmsrv_ray.identity import mismatch
from llmsrv_ray.lifeline import Answer, Greeting, Knock, Line, LineError, Note, proof, proves
from llmsrv_ray.stage import StageOptions

log = logging.getLogger("llmsrv.cluster")

_MOST_STRANGERS = 32  # connections that have not shown the token yet
_REPEAT_SECONDS = 60
_MOST_REFUSALS_LOGGED = 64  # in that time


class _RefusedError(Exception):
    pass


class Door:
    def __init__(
        self,
        listener: socket.socket,
        ray: Ray,
        names: Sequence[str],
        token: str,
        silence_seconds: float,
        local_options: StageOptions,
    ) -> None:
        self._listener = listener
        self._ray = ray
        self._names = names
        self._token = token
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
        line, greeting = Line(connection), Greeting(secrets.token_hex(16))
        with connection, suppress(LineError):
            try:
                line.send(greeting)
                knock = line.expect(Knock)
            finally:
                self._strangers.release()
            try:
                options = self._check(greeting, knock)
                worker = self._seat(address, knock.host_name)
            except _RefusedError as refusal:
                self._report(f"refused a worker at {address}: {refusal}")
                line.send(Answer(str(refusal)))
                return
            self._keep(line, worker, options, proof(self._token, "front", greeting, knock.challenge))

    def _check(self, greeting: Greeting, knock: Knock) -> StageOptions:
        if not proves(knock.proof, proof(self._token, "worker", greeting, knock.challenge)):
            raise _RefusedError("its token is not the front's; give it the front's with --rpc-token-file")
        if difference := mismatch(knock.identity):
            raise _RefusedError(difference)
        try:
            return msgspec.convert(knock.options, StageOptions)
        except msgspec.ValidationError as error:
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

    def _keep(self, line: Line, worker: int, options: StageOptions, front_proof: str) -> None:
        def tell(text: str) -> None:
            with suppress(LineError):
                line.send(Note(text))

        site, cause = None, "Ray stopped on the front"
        try:
            link = self._ray.link()
            line.send(Answer(None, front_proof, link.address, self._silence_seconds))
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

    def _report(self, refusal: str) -> None:
        """A refused worker tries again every second."""
        now = time.monotonic()
        with self._changed:
            self._refusals = {text: at for text, at in self._refusals.items() if now - at < _REPEAT_SECONDS}
            if refusal not in self._refusals and len(self._refusals) < _MOST_REFUSALS_LOGGED:
                self._refusals[refusal] = now
                log.warning("%s", refusal)
