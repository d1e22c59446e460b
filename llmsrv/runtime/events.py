"""Tells listeners what happens to the registry's models."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Literal, NamedTuple

from llmsrv.runtime.entry import Stage, State

_MOST_UNREAD = 1024


class Event(NamedTuple):
    kind: Literal[
        "model_status", "model_remove", "models_reload", "download_progress", "download_finished", "download_failed"
    ]
    model: str
    state: State | None = None
    stage: Stage | None = None
    failure: str | None = None
    done: int = 0  # of a download's bytes
    total: int = 0


class Events:
    def __init__(self) -> None:
        self._queues: set[asyncio.Queue[Event | None]] = set()
        self._is_closed = False

    def send(self, event: Event) -> None:
        """Hands an event to every listener. One that is far behind is ended, and can start again from the list."""
        for queue in list(self._queues):
            if queue.qsize() < _MOST_UNREAD:
                queue.put_nowait(event)
            else:
                self._queues.remove(queue)
                queue.put_nowait(None)

    def close(self) -> None:
        self._is_closed = True
        for queue in self._queues:
            queue.put_nowait(None)

    async def listen(self, quiet_seconds: float | None) -> AsyncGenerator[Event | None]:
        """Yields None once it listens and after each silence of this length, and the events as they come."""
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        self._queues.add(queue)
        try:
            yield None
            while not self._is_closed:
                try:
                    event = await asyncio.wait_for(queue.get(), quiet_seconds)
                except TimeoutError:
                    yield None
                    continue
                if event is None:
                    return
                yield event
        finally:
            self._queues.discard(queue)
