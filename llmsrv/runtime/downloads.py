"""Downloads models in the background, and reports their progress."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio.to_thread

from llmsrv.formats.hub.file_choice import is_gguf
from llmsrv.models import Model
from llmsrv.runtime.events import Event, Events
from llmsrv.runtime.load import check_model
from llmsrv.runtime.locate import fetch_model
from llmsrv.runtime.spec import ModelSpec
from llmsrv.system.errors import StartupError

_REPORT_SECONDS = 0.25


@dataclass
class Download:
    done: int = 0  # in bytes
    total: int = 0
    is_cancelled: bool = False
    reported_at: float = 0.0


class Downloads:
    def __init__(self, events: Events) -> None:
        self.running: dict[str, Download] = {}  # by the model's name
        self._events = events

    async def fetch(
        self, name: str, spec: ModelSpec, on_bytes: Callable[[], None] = lambda: None, *, only_gguf: bool = False
    ) -> Path:
        """Gives the path of a model on a hub, which it downloads unless it is cached. Raises StartupError."""
        download, loop = self.running.setdefault(name, Download()), asyncio.get_running_loop()

        def report() -> None:
            on_bytes()
            self._events.send(Event("download_progress", name, done=download.done, total=download.total))

        def note(done: int, total: int) -> None:
            if download.is_cancelled:
                raise StartupError("the download was cancelled")
            download.done, download.total = max(download.done, done), max(download.total, total)
            if (now := time.monotonic()) >= download.reported_at + _REPORT_SECONDS:
                download.reported_at = now
                loop.call_soon_threadsafe(report)

        def check(model: Model) -> None:
            if only_gguf and not is_gguf(model.path.name):
                raise StartupError("it has no GGUF file; name a repository that has, or add this one to the presets")
            check_model(spec, model)

        try:
            work = partial(fetch_model, spec, check, note)
            return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
        finally:
            self.running.pop(name, None)
