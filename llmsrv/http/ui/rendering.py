"""Renders Markdown in a helper process, started on first use.

A thread would take the interpreter from the engine, and one slow pattern in a lexer would stop every stream.
"""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from html import escape
from typing import NamedTuple

from llmsrv.system.errors import ServerError, UnavailableError
from llmsrv.system.helper_pool import HelperPool, OverLimitError

log = logging.getLogger(__name__)

MOST_CHARACTERS = 200_000
MOST_SECONDS = 3
_MOST_BYTES = 256 << 20
_MOST_HTML = 16 << 20  # characters
_REST_FACTOR = 30  # after a render, a growing text rests this many times as long
_HELPERS = HelperPool("render Markdown", most=1, most_idle=1)


class Rendered(NamedTuple):
    settled: str  # the HTML of the blocks that no further text can change
    open: str  # and of the rest
    offset: int  # where the rest starts in the text
    seconds: float


def plain(text: str) -> str:
    return f'<p class="plain">{escape(text)}</p>'


class Renderer:
    """Renders one text at a time, so that the page takes one core at most."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "markdown")

    async def render(self, text: str) -> Rendered | None:
        """Gives the text's HTML, or None if it is too long or too slow to render."""
        if len(text) > MOST_CHARACTERS:
            return None
        return await asyncio.get_running_loop().run_in_executor(self._thread, _render, text)

    async def whole(self, text: str) -> str:
        rendered = await self.render(text)
        return rendered.settled + rendered.open if rendered else plain(text)


def _render(text: str) -> Rendered | None:
    with suppress(OverLimitError, ServerError, UnavailableError):
        outcome = _HELPERS.run("llmsrv.http.ui.markdown:render", text, seconds=MOST_SECONDS, most_bytes=_MOST_BYTES)
        settled, rest, offset = outcome.result
        if len(settled) + len(rest) <= _MOST_HTML:
            return Rendered(settled, rest, offset, outcome.seconds)
    log.warning("a text of %d characters could not be rendered, so the page shows it plain", len(text))
    return None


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
        """Gives the added `text` and, if it was rendered, the newly `settled` HTML and the `open` HTML after it."""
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
