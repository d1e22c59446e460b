"""Starts a server, waits until it is ready, and always stops it."""

import asyncio
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from llmsrv.bench.plan import PORT_MARK, Target
from llmsrv.client.endpoint import Endpoint
from llmsrv.client.exchange import RequestFailedError, get
from llmsrv.client.text import printable
from llmsrv.system.errors import StartupError

_STOP_SECONDS = 15
_LOG_LINES, _LOG_BYTES = 15, 16384


@dataclass
class Child:
    name: str
    endpoint: Endpoint
    process: "subprocess.Popen[bytes]"
    log: IO[bytes]

    async def wait_until_ready(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not (ending := self.ending()):
            with suppress(RequestFailedError):
                if (await get(self.endpoint, "/health", min(seconds, 5))).status < 500:  # a 404 too: it is serving
                    return
            if time.monotonic() > deadline:
                hint = f"check that it listens on 127.0.0.1:{PORT_MARK}, or raise --start-timeout"
                raise StartupError(f"{self.name} was not ready in {seconds:g} s; {hint}. {self.log_end()}")
            await asyncio.sleep(0.05)
        raise StartupError(f"{self.name} {ending} before it was ready; check its command. {self.log_end()}")

    def ending(self) -> str:
        """Says how the process ended, or returns "" while it runs."""
        if (status := self.process.poll()) is None:
            return ""
        return f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"

    def log_end(self) -> str:
        file = self.log.fileno()
        end = os.pread(file, _LOG_BYTES, max(0, os.fstat(file).st_size - _LOG_BYTES))
        lines = [f"  {printable(line)}" for line in end.decode(errors="replace").splitlines() if line.strip()]
        return "\n".join(["The end of its log:", *lines[-_LOG_LINES:]]) if lines else "Its log is empty."


@contextmanager
def started(target: Target, key: str) -> Iterator[Child]:
    """Runs a target's command on a free port until the block ends.

    It is not async, so that no cancellation can come between starting the process and owning it, or interrupt the stop.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [word.replace(PORT_MARK, str(port)) for word in target.command]
    with tempfile.TemporaryFile() as log:
        try:
            # Its id then names a group of its own, which also holds whatever a wrapper script starts.
            process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        except OSError as error:
            raise StartupError(
                f"{target.name}: cannot run {words[0]!r} ({error.strerror}); check its command"
            ) from error
        try:
            yield Child(target.name, Endpoint("127.0.0.1", port, key=key), process, log)
        finally:
            _stop(process)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):  # macOS refuses a group of zombies
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_STOP_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
