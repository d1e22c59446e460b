"""Starts and stops the processes that run Ray."""

import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from llmsrv.cluster.certificates import private_file
from llmsrv.cluster.child_pipe import NodeOrder, Pipe, Start, Started

_START_SECONDS = 120
_SEND_SECONDS = 60

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this stops Ray from finding its address by 8.8.8.8
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run` it would send the working folder to every node
}


class RayError(Exception):
    """Ray's processes did not start."""


class Child:
    """One of this package's modules, as a process that ends when this one does. It may raise RayError."""

    def __init__(self, module: str, order: NodeOrder) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="llmsrv-", dir=_short_temp_folder()))
        self._stopping = threading.Lock()
        self._family: set[psutil.Process] = set()
        ours, theirs = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_SECONDS, 0))
        self._files = ExitStack()
        secret = self._secret_variables(order)
        with theirs, (self._folder / "output").open("wb") as output:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", f"llmsrv.cluster.{module}"],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=subprocess.STDOUT,
                env={"RAY_AUTH_MODE": "token"} | dict(os.environ) | _ENVIRONMENT | secret,
                start_new_session=True,  # Ctrl-C is for the parent, which may have requests to finish
            )
        self.pipe = Pipe(ours.detach())
        self.pipe.send(Start(order.own_address, order.cluster_address, self._folder))

    def started(self) -> Started:
        """Waits for its first message."""
        try:
            answer = self.pipe.receive(Started) if self.pipe.poll(_START_SECONDS) else Started("it took too long")
        except (EOFError, OSError):
            answer = Started(self._last_words())
        if answer.failure is not None:
            self.stop()
            raise RayError(f"Ray did not start: {answer.failure}")
        self.note_family()
        return answer

    def note_family(self) -> None:
        """Once it has died, its descendants can no longer be found."""
        with suppress(psutil.Error):
            self._family = {*filter(psutil.Process.is_running, self._family), *self._process.children(recursive=True)}

    def stop(self) -> None:
        """By force, since a frozen actor would never notice that its node is gone."""
        with self._stopping:
            self.note_family()
            for process in (self._process, *self._family):
                with suppress(psutil.Error):
                    process.kill()
            with suppress(psutil.Error):
                self._process.wait(5)
            shutil.rmtree(self._folder, ignore_errors=True)
            self._files.close()

    def _secret_variables(self, order: NodeOrder) -> dict[str, str]:
        variables: dict[str, str] = {}
        if order.token:
            variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": order.token}
        if own := order.credentials:
            variables["RAY_USE_TLS"] = "1"
            for name, text in (("SERVER_CERT", own.certificate), ("SERVER_KEY", own.key), ("CA_CERT", own.authority)):
                variables[f"RAY_TLS_{name}"] = self._files.enter_context(private_file(text))
        return variables

    def _last_words(self) -> str:
        with suppress(OSError, IndexError):
            return (self._folder / "output").read_text(errors="replace").strip().splitlines()[-1][:300]
        return "its process ended"


def _short_temp_folder() -> str:
    """Ray's sockets lie some 80 characters below it, and a socket's path has at most 103."""
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= 16 else "/tmp"
