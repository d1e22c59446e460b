"""Runs work that a client or a downloaded file can make endless in helper processes, which are killed at a limit.

A thread could not be stopped, and would take the GIL from the engine. `helper_main` is the other end.
"""

import atexit
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from llmsrv.system.errors import ServerError, UnavailableError
from llmsrv.system.units import size_text

_MOST_IDLE_BYTES = 96 << 20
_LOOK_SECONDS = 0.01
_BUFFER_BYTES = 1 << 18


class OverLimitError(Exception):
    """A job took too much processor time, memory or stack. The message says which, as "it ran for more than 5 s"."""


class Outcome(NamedTuple):
    result: Any
    seconds: float  # of processor time


class _Helper:
    """One helper process, which takes one job at a time."""

    def __init__(self, arguments: list[str]) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # In a session of its own, Ctrl-C does not reach it. It ends when its standard input does.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "llmsrv.system.helper_main", str(theirs.fileno()), *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            self._channel = ours.makefile("rwb", _BUFFER_BYTES)  # which keeps the socket open
            self._descriptor = ours.fileno()

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    @property
    def resident_bytes(self) -> int:
        with suppress(psutil.NoSuchProcess):
            return int(psutil.Process(self._child.pid).memory_info().rss)
        return 0

    def run(self, job: str, arguments: tuple[object, ...], seconds: float, most_bytes: int) -> Outcome | None:
        """Gives the job's outcome, or None if the helper failed."""
        try:
            # Pickling to a file lets go of the GIL at each write, however large the arguments are.
            pickle.dump((job, arguments, seconds), self._channel, pickle.HIGHEST_PROTOCOL)
            self._channel.flush()
            self._wait_for_reply(most_bytes)
            reply = pickle.load(self._channel)
        except (ConnectionError, EOFError, pickle.UnpicklingError):
            status = self._child.wait()
            if status == -signal.SIGPROF:
                raise OverLimitError(f"it ran for more than {seconds:g} s") from None
            if status > 0:
                return None
            reply = None  # its stack overflowed, or the system killed it
        if reply is None:
            raise OverLimitError("it ran out of memory or stack")
        return Outcome(*reply)

    def close(self) -> None:
        self._child.kill()
        with suppress(OSError):
            self._channel.close()
        self._child.__exit__(None, None, None)

    def _wait_for_reply(self, most_bytes: int) -> None:
        """Watches the helper's memory from outside, since macOS does not enforce RLIMIT_AS."""
        with selectors.PollSelector() as selector:
            selector.register(self._descriptor, selectors.EVENT_READ)
            while not selector.select(_LOOK_SECONDS):
                if self.resident_bytes > most_bytes:
                    raise OverLimitError(f"it needed more than {size_text(most_bytes)} of memory")


class HelperPool:
    """The helpers for one kind of work, which start when they are first needed. Threads may share a pool.

    A pool lasts as long as the process, so make it at the top of a module.
    """

    def __init__(
        self, purpose: str, *, most: int, most_idle: int, spare_for: str = "", most_frames: int = 1000
    ) -> None:
        """Makes an empty pool. `purpose` follows "failed to" in errors, and `most_frames` is the recursion limit.

        If `spare_for` names a module, one more helper than is in use is kept waiting with that module imported, so that
        a quick job beside a slow one need not wait for a process to start.
        """
        self._purpose = purpose
        self._most = most
        self._most_idle = most_idle
        self._spare_for = spare_for
        self._most_frames = most_frames
        self._places = threading.Semaphore(most)
        self._lock = threading.Lock()
        self._idle: list[_Helper] = []  # the last one has the warmest caches
        self._busy = 0
        atexit.register(self.close_idle)

    def run(self, job: str, *arguments: object, seconds: float, most_bytes: int) -> Outcome:
        """Calls the function that `job` names as "module:function", and blocks. Its arguments and result are pickled.

        `seconds` is processor time, so load does not fail a job. A caller waits for another only if `most` are running.
        """
        with self._places:
            try:
                helper = self._take()
            except OSError as error:
                raise UnavailableError(f"no process can be started to {self._purpose} ({error}); try again") from error
            is_reusable, started = False, time.monotonic()
            try:
                outcome = helper.run(job, arguments, seconds, most_bytes)
                if outcome is None:
                    raise ServerError(f"a helper process failed to {self._purpose}; the server's log has the details")
                # A quick job cannot have grown much, and measuring would be a good part of its cost.
                is_reusable = time.monotonic() - started < _LOOK_SECONDS or helper.resident_bytes < _MOST_IDLE_BYTES
                return outcome
            finally:
                self._give_back(helper, is_reusable=is_reusable)

    def close_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _take(self) -> _Helper:
        with self._lock:
            while self._idle and not self._idle[-1].is_alive:
                self._idle.pop().close()
            helper = self._idle.pop() if self._idle else self._start()
            self._busy += 1
            if self._spare_for and not self._idle and self._busy < self._most:
                with suppress(OSError):
                    self._idle.append(self._start())
            return helper

    def _give_back(self, helper: _Helper, *, is_reusable: bool) -> None:
        with self._lock:
            self._busy -= 1
            if is_reusable and len(self._idle) < self._most_idle:
                self._idle.append(helper)
                return
        helper.close()

    def _start(self) -> _Helper:
        return _Helper([str(self._most_frames), self._spare_for])
