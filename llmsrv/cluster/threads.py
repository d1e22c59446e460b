"""Keeps count of the threads that a part of the cluster starts, so that closing it can wait for them."""

import threading
from collections.abc import Callable
from functools import partial
from typing import ParamSpec

P = ParamSpec("P")


class Threads:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started: list[threading.Thread] = []

    def start(self, name: str, work: Callable[P, object], *arguments: P.args, **named: P.kwargs) -> None:
        thread = threading.Thread(target=partial(work, *arguments, **named), name=name, daemon=True)
        with self._lock:
            thread.start()
            self._started = [*(each for each in self._started if each.is_alive()), thread]

    def join(self) -> None:
        """Waits for all of them, and for any that they start meanwhile. The caller must first tell them to end."""
        while True:
            with self._lock:
                running = [each for each in self._started if each.is_alive()]
            if not running:
                return
            for thread in running:
                thread.join()
