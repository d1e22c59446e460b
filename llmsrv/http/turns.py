"""Keeps each turn of the event loop short while thousands of clients arrive or upload at once."""

import asyncio
from collections import deque

_PER_TURN = 4


class Turns:
    """Lets a few callers go on in each turn of the loop, in their order of arrival. Most never have to wait."""

    def __init__(self) -> None:
        self._left = _PER_TURN
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def wait(self) -> None:
        loop = asyncio.get_running_loop()
        if self._left == _PER_TURN:
            loop.call_soon(self._next_turn, loop)
        if self._left:
            self._left -= 1
        else:
            self._waiting.append(turn := loop.create_future())
            await turn

    def _next_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        self._left = _PER_TURN
        while self._left and self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                self._left -= 1
        if self._left < _PER_TURN:
            loop.call_soon(self._next_turn, loop)
