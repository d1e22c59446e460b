"""Starts and stops the processes that run Ray."""

import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

_START_SECONDS = 120
_SEND_SECONDS = 60

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this stops Ray from finding its address by 8.8.8.8
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}


class RayError(Exception):
    """Ray's processes did not start."""


@dataclass(frozen=True)
class NodeOrder:
    own_address: str | None  # None starts no node, and uses the one that the cluster has on this machine
    cluster_address: str | None  # None starts a cluster
    token: str | None = field(repr=False)  # None is wherever Ray looks for it


class Child:
    """One of this package's modules, as a process that ends when this one does. It may raise RayError."""

    def __init__(self, module: str, order: NodeOrder) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="llmsrv-", dir=_short_temp_folder()))
        self._stopping = threading.Lock()
        self._family: set[psutil.Process] = set()
        ours, theirs = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_SECONDS, 0))
        secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": order.token} if order.token else {}
        with theirs, (self._folder / "output").open("wb") as output:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", f"llmsrv_ray.{module}"],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=subprocess.STDOUT,
                env={"RAY_AUTH_MODE": "token"} | dict(os.environ) | _ENVIRONMENT | secret,
                start_new_session=True,  # Ctrl-C is for the parent, which may have requests to finish
            )
        self.pipe: Connection[Any, Any] = Connection(ours.detach())
        self.pipe.send((order, self._folder))

    def started(self) -> Any:
        """Waits for its first message."""
        try:
            answer = self.pipe.recv() if self.pipe.poll(_START_SECONDS) else RayError("it took too long")
        except (EOFError, OSError):
            answer = RayError(self._last_words())
        if isinstance(answer, RayError):
            self.stop()
            raise RayError(f"Ray did not start: {answer}")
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

    def _last_words(self) -> str:
        with suppress(OSError, IndexError):
            return (self._folder / "output").read_text(errors="replace").strip().splitlines()[-1][:300]
        return "its process ended"


def _short_temp_folder() -> str:
    """Ray's sockets lie some 70 characters below it, and a socket's path has at most 103."""
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= 16 else "/tmp"
