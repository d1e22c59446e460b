"""Compiles grammars on trial in a helper process, so that the server only compiles what is known to be affordable."""

import hashlib
import time

from llmsrv.grammar.isolation import MOST_BYTES, run_isolated
from llmsrv.system.errors import RequestError
from llmsrv.system.helper_pool import OverLimitError

TRIAL_SECONDS = 3
REQUEST_SECONDS = 15
_MOST_REMEMBERED = 8192
_TOO_COSTLY = f"it is too complex to compile in {TRIAL_SECONDS} s and {MOST_BYTES >> 20} MiB; make it smaller"

_verdicts: dict[bytes, str] = {}  # an agent sends the same tools with every request


class OutOfTimeError(RequestError):
    """A request's trials have together taken too long."""


class Trials:
    """The trials of one request, which share a limit. Each returns what is wrong, or an empty text."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + REQUEST_SECONDS

    def compile(self, lark: str) -> str:
        """Tries a grammar that names no tokens."""
        return self._run("compile_problem", lark)

    def cost(self, lark: str) -> str:
        """Tries any grammar, but only for its time and memory."""
        return self._run("compile_only", lark)

    def pattern(self, pattern: str) -> str:
        """Tries whether a finished value can be checked against a pattern."""
        return self._run("bad_pattern", pattern)

    def charge(self, seconds: float) -> None:
        """Counts time that was spent on another thread or in another process."""
        self._deadline -= seconds

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise OutOfTimeError(f"the schemas take over {REQUEST_SECONDS} s to compile; send fewer or simpler ones")

    def _run(self, job: str, text: str) -> str:
        self._check_time()
        digest = hashlib.sha256(f"{job} {text}".encode()).digest()
        if (verdict := _verdicts.get(digest)) is None:
            try:
                verdict, seconds = run_isolated(job, text, seconds=TRIAL_SECONDS)
            except OverLimitError:
                verdict, seconds = _TOO_COSTLY, TRIAL_SECONDS
            self.charge(seconds)
            if len(_verdicts) >= _MOST_REMEMBERED:
                _verdicts.clear()
            _verdicts[digest] = verdict
        return verdict
