"""Accounts for the processor time and the memory that following one request's grammar takes, over all its choices."""

import resource
import sys

import psutil

from llmsrv.system.errors import RequestError

# A grammar earns processor time with each token, and may save up a little.
SECONDS_PER_TOKEN = 0.05
MOST_SAVED_SECONDS = 1.0
_MEASURE_EVERY_BYTES = 4 << 20


def touched_bytes() -> int:
    """Returns how much fresh memory this thread has ever touched. Only Linux tells."""
    if sys.platform != "linux":
        return 0
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * resource.getpagesize()


class GrammarCost:
    """Counts one request's grammar work. `size` is measured from outside, as llguidance does not report its lexer's.

    It counts only memory that the grammar's own thread touched and the process kept, so others cannot inflate it.
    """

    def __init__(self) -> None:
        self.size = 0
        self._seconds_left = MOST_SAVED_SECONDS
        self._touched = self._touched_when_measured = 0
        self._resident_at_first = _resident_bytes()

    def add_token(self, seconds: float, touched: int) -> None:
        """Raises RequestError once the request has spent more time than it has earned."""
        self._seconds_left = min(self._seconds_left + SECONDS_PER_TOKEN - seconds, MOST_SAVED_SECONDS)
        if self._seconds_left < 0:
            raise RequestError(f"the grammar takes over {SECONDS_PER_TOKEN} s a token; make it less ambiguous")
        self._touched += touched
        if self._touched - self._touched_when_measured > _MEASURE_EVERY_BYTES:
            self._touched_when_measured = self._touched
            self.size = max(self.size, min(self._touched, _resident_bytes() - self._resident_at_first))


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
