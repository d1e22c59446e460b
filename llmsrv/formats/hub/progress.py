"""Reports how far a download has come, in place of the hub client's bars."""

import logging
import sys
import time
from collections.abc import Callable
from typing import Any

from llmsrv.system.units import size_text

log = logging.getLogger(__name__)

_TERMINAL_SECONDS = 0.25
_LOG_SECONDS = 30

# Hears the bytes that have arrived and their total, on any thread. If it raises, the download ends.
OnProgress = Callable[[int, int], None]


class ShownProgress:
    """Keeps one line up to date on a terminal, and otherwise logs one now and then."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._interval = _TERMINAL_SECONDS if self._is_terminal else _LOG_SECONDS
        self._shown_at = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        if not total or (now := time.monotonic()) < self._shown_at + self._interval:
            return
        self._shown_at = now
        line = f"{100 * done // total}% of {size_text(total)} downloaded"
        if not self._is_terminal:
            log.info("%s", line)
        elif log.isEnabledFor(logging.INFO):
            # The cursor goes back, so that the next line of the log replaces this one.
            print(f"{line:<28}", end="\r", file=sys.stderr, flush=True)


def reporting_bar(on_bytes: Callable[[int], None]) -> Any:
    """Gives a class for the client's `tqdm_class`. The client makes several bars, of which some count bytes."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._counts_bytes, self._done = options.get("unit") == "B", 0
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self._done += int(n or 0)
            if self._counts_bytes:
                on_bytes(self._done)

    return Bar
