"""Pauses a request whose client reads more slowly than the engine writes, so that its tokens do not pile up."""

from collections.abc import Callable

from llmsrv.engine.request import Event, Request, Update
from llmsrv.engine.sequence import Listener, Sequence
from llmsrv.engine.service.reply import Reply
from llmsrv.engine.ticket import Ticket, token_bytes
from llmsrv.system.errors import RequestError, UnavailableError

_MOST_UNREAD_BYTES = 1 << 19
_UPDATE_BYTES = 150


class PacedReply(Reply):
    """Pauses its requests while too many of their updates are unread.

    `on_pause` hears of each change to `ticket.paused`, and `on_end` once that the reply is done or closed.
    """

    def __init__(
        self,
        requests: list[Request],
        start: Callable[[Request, Listener], Sequence],
        stop: Callable[[Sequence], None],
        at_once: int,
        ticket: Ticket,
        on_pause: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self._ticket, self._on_pause = ticket, on_pause
        self._endings = [on_end]
        self._update_bytes = _UPDATE_BYTES + token_bytes(requests[0])
        self._most_unread = max(2, _MOST_UNREAD_BYTES // self._update_bytes)
        self._charged = 0  # for the longest backlog so far, in updates
        super().__init__(requests, start, stop, at_once)

    async def next(self) -> tuple[int, Update]:
        found = await super().next()
        if self._ticket.paused and len(self._events) <= self._most_unread // 2:
            self._set_paused(paused=False)
        if self.done:
            self.close()
        return found

    def close(self) -> None:
        super().close()
        self.direct_write = None  # which leads back here, and would keep everything until a full collection
        while self._endings:
            self._endings.pop()()

    def _receive(self, index: int, event: Event) -> None:
        if not self._endings:
            return
        super()._receive(index, event)
        if len(self._events) <= self._most_unread:
            return
        if not self._ticket.paused:
            self._set_paused(paused=True)
        if self._ticket.account and (more := len(self._events) - self._charged) > 0:
            try:
                self._ticket.account.charge(more * self._update_bytes, "its unread tokens", "read the stream faster")
                self._charged += more
            except (RequestError, UnavailableError) as error:
                self.close()
                self._events.clear()
                self._events.append((index, error.with_traceback(None)))

    def _set_paused(self, *, paused: bool) -> None:
        self._ticket.paused = paused
        self._on_pause()
