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
    # Ray has no other switch for this: despite its name, it stops Ray from finding its own address by way of 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run` it would send the working folder to every node
}
_OWN_NODE_ENVIRONMENT = {
    "RAY_memory_monitor_refresh_ms": "0",  # a worker is meant to fill its machine
    "RAY_worker_niceness": "0",
    # These would report to the agents and the dashboard, which are not started.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_timeline": "0",
}


class RayError(Exception):
    """Ray's processes did not start."""


def ray_environment(order: NodeOrder, files: ExitStack) -> dict[str, str]:
    """Gives the environment of a process that runs Ray. The files with its keys last until `files` is closed."""
    variables = {"RAY_AUTH_MODE": "token"} | dict(os.environ) | _ENVIRONMENT
    if order.own_address:
        variables |= _OWN_NODE_ENVIRONMENT
    if order.token:
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": order.token}
    if own := order.credentials:
        variables["RAY_USE_TLS"] = "1"
        for name, text in (("SERVER_CERT", own.certificate), ("SERVER_KEY", own.key), ("CA_CERT", own.authority)):
            variables[f"RAY_TLS_{name}"] = files.enter_context(private_file(text))
    return variables


class Child:
    """Runs one of this package's modules as a process that ends when this one does. It may raise RayError."""

    def __init__(self, module: str, order: NodeOrder) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="llmsrv-", dir=_short_temp_folder()))
        self._stopping = threading.Lock()
        self._family: set[psutil.Process] = set()
        ours, theirs = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_SECONDS, 0))
        self._files = ExitStack()
        with theirs, (self._folder / "output").open("wb") as output:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", f"llmsrv.cluster.{module}"],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=subprocess.STDOUT,
                env=ray_environment(order, self._files),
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
        """Records its descendants, which can no longer be found once it has died."""
        with suppress(psutil.Error):
            self._family = {*filter(psutil.Process.is_running, self._family), *self._process.children(recursive=True)}

    def stop(self) -> None:
        """Kills it and its descendants, since a frozen actor would never notice that its node is gone."""
        with self._stopping:
            self.note_family()
            for process in (self._process, *self._family):
                with suppress(psutil.Error):
                    process.kill()
            with suppress(psutil.Error):
                self._process.wait(5)
            shutil.rmtree(self._folder, ignore_errors=True)
            self._files.close()

    def _last_words(self) -> str:
        with suppress(OSError, IndexError):
            return (self._folder / "output").read_text(errors="replace").strip().splitlines()[-1][:300]
        return "its process ended"


def _short_temp_folder() -> str:
    """Picks a short folder, since Ray's sockets lie some 80 characters below it and a socket's path has at most 103."""
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= 16 else "/tmp"
