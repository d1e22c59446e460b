"""Renders Markdown in a process of its own, started on first use.

A thread would take the interpreter from the engine, and one slow pattern in a lexer would stop every stream.
"""

import asyncio
import logging
import sys
import time
from contextlib import suppress
from html import escape
from typing import NamedTuple

import orjson

log = logging.getLogger(__name__)

MOST_CHARACTERS = 200_000
_MOST_ANSWER_BYTES = 16 << 20
_REST_FACTOR = 30  # after a render, a growing text rests this many times as long


class Rendered(NamedTuple):
    settled: str  # the HTML of the blocks that no further text can change
    open: str  # and of the rest
    offset: int  # where the rest starts in the text
    seconds: float


def plain(text: str) -> str:
    return f'<p class="plain">{escape(text)}</p>'


class Renderer:
    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()

    async def render(self, text: str) -> Rendered | None:
        """None if the text is too long or too slow."""
        if len(text) > MOST_CHARACTERS:
            return None
        await self._turn.acquire()
        # A caller that leaves must not leave its answer in the pipe for the next.
        exchange = asyncio.create_task(self._exchange(text))
        exchange.add_done_callback(lambda _: self._turn.release())
        return await asyncio.shield(exchange)

    async def whole(self, text: str) -> str:
        rendered = await self.render(text)
        return rendered.settled + rendered.open if rendered else plain(text)

    async def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

    async def _exchange(self, text: str) -> Rendered | None:
        try:
            if self._process is None or self._process.returncode is not None:
                self._process = await _start()
            assert self._process.stdin and self._process.stdout
            self._process.stdin.write(orjson.dumps(text) + b"\n")
            answer = orjson.loads(await self._process.stdout.readline())
        except (OSError, ValueError):
            log.warning("a text of %d characters could not be rendered, so the page shows it plain", len(text))
            await self.close()
            return None
        return Rendered(*answer) if answer else None


async def _start() -> asyncio.subprocess.Process:
    pipe, command = asyncio.subprocess.PIPE, [sys.executable, "-P", "-m", "llmsrv.http.ui.worker"]
    # In its own session, so that Ctrl-C leaves it to finish the open replies. It ends when its input does.
    return await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, limit=_MOST_ANSWER_BYTES, start_new_session=True
    )


class GrowingText:
    """Renders each finished block once, and the open one as often as its cost allows."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._unsent: list[str] = []
        self._open = ""
        self._stale = False
        self._failed = False
        self._due = 0.0

    def add(self, text: str) -> None:
        self._unsent.append(text)

    async def news(self, *, last: bool = False) -> dict[str, str] | None:
        """The added `text` and, if it was rendered, the newly `settled` HTML and the `open` HTML that follows it."""
        added, self._unsent = "".join(self._unsent), []
        self._open += added
        if not added and not (last and self._stale):
            return None
        self._stale = not self._failed
        if self._failed or (not last and time.monotonic() < self._due):
            return {"text": added}
        rendered = await self._renderer.render(self._open)
        self._stale, self._failed = False, rendered is None
        if rendered is None:
            return {"text": added, "settled": "", "open": plain(self._open)}
        self._open = self._open[rendered.offset :]
        self._due = time.monotonic() + min(_REST_FACTOR * rendered.seconds, 3)
        return {"text": added, "settled": rendered.settled, "open": rendered.open}
