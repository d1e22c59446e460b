"""Runs work that a client's schema or grammar can make endless in another process, which is killed at a limit.

A thread could not be stopped, and llguidance's compiler and a backtracking pattern bound neither time nor memory.
"""

import atexit
import json
import selectors
import subprocess
import sys
from contextlib import suppress
from queue import Empty, Full, LifoQueue
from typing import Any, NamedTuple

import psutil

from llmsrv.system.errors import ServerError, UnavailableError

MOST_BYTES = 256 << 20
_MOST_IDLE_BYTES = 96 << 20
_MOST_IDLE = 2
_LOOK_SECONDS = 0.01


class OverLimitError(Exception):
    """A job took too much processor time or memory."""


class Outcome(NamedTuple):
    result: Any
    seconds: float  # of processor time


class _Process:
    def __init__(self) -> None:
        command, pipe = [sys.executable, "-P", "-m", "llmsrv.grammar.isolated_jobs"], subprocess.PIPE
        # In a session of its own, Ctrl-C does not reach it. It ends when its input does.
        self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        self._usage = psutil.Process(self._child.pid)

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    @property
    def resident_bytes(self) -> int:
        with suppress(psutil.NoSuchProcess):
            return int(self._usage.memory_info().rss)
        return 0

    def ask(self, line: bytes) -> Outcome:
        child = self._child
        assert child.stdin and child.stdout
        child.stdin.write(line)
        child.stdin.flush()
        with selectors.PollSelector() as selector:
            selector.register(child.stdout, selectors.EVENT_READ)
            while not selector.select(_LOOK_SECONDS):
                if self.resident_bytes > MOST_BYTES:
                    raise OverLimitError
        if answer := child.stdout.readline():
            return Outcome(*json.loads(answer))
        if child.wait() < 0:  # by its timer's signal, or an overflow of its stack
            raise OverLimitError
        raise ServerError("the process that checks schemas and grammars failed; the server's log has the details")

    def close(self) -> None:
        self._child.kill()
        with suppress(OSError):
            self._child.__exit__(None, None, None)


_idle: LifoQueue[_Process] = LifoQueue(_MOST_IDLE)


def run_isolated(job: str, *arguments: object, seconds: float) -> Outcome:
    """Runs a job of `isolated_jobs`, and blocks. Each caller gets a process of its own, so none waits for another."""
    line = json.dumps([job, arguments, seconds]).encode() + b"\n"
    process = None
    try:
        process = _idle_process() or _Process()
        outcome = process.ask(line)
        if process.resident_bytes < _MOST_IDLE_BYTES:
            with suppress(Full):
                _idle.put_nowait(process)
                process = None
        return outcome
    except OSError as error:
        raise UnavailableError(f"no process can be run to check a schema or grammar ({error}); try again") from error
    finally:
        if process:
            process.close()


def _idle_process() -> _Process | None:
    with suppress(Empty):
        while not (process := _idle.get_nowait()).is_alive:
            process.close()
        return process
    return None


@atexit.register
def _close_idle() -> None:
    while process := _idle_process():
        process.close()
