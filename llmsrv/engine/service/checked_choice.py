"""Stands between the engine and a reply: checks each value that needs it, and has one that fails drawn again.

Events are handled strictly in order, so the result does not depend on how far the engine had run ahead of a check.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from llmsrv.engine.request import Event, Finished, Progress, Request, Token
from llmsrv.engine.sequence import Listener
from llmsrv.grammar.isolation import MOST_BYTES, run_isolated
from llmsrv.grammar.watch import Redraw, Value
from llmsrv.sampling.settings import Sampling
from llmsrv.system.errors import RequestError
from llmsrv.system.helper_pool import OverLimitError

MOST_REDRAWS = 3  # of one value
CHECK_SECONDS = 2
_EVENTS_A_TURN = 64  # of the event loop

Stop = Callable[[], None]

_checkers = ThreadPoolExecutor(4, "schema-check")


class CheckedChoice:
    """One request, as its listener is to see it: nothing that is drawn again ever reaches that."""

    def __init__(
        self, request: Request, listener: Listener, start: Callable[[Request, Listener], Stop], turn: asyncio.Lock
    ) -> None:
        """Starts the request. The choices of one client request share `turn`, and so one checking thread."""
        new_watch = request.new_watch
        assert new_watch
        self._request, self._listener, self._start, self._turn = request, listener, start, turn
        self._new_watch, self._watch = new_watch, new_watch()
        self._tokens: list[Token] = []
        self._sent = 0
        self._attempt = 0
        self._failed: list[Value] = []  # the draws of the value that is being drawn again
        self._is_warmed = False  # the draws are not by the request's own samplers
        self._has_passed = False  # the value that was drawn again
        self._prompt = Progress(0, 0, 0.0, [])
        self._first_token_at = 0.0
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._stop: Stop | None = start(replace(request, stream=True, report_progress=True), self._events.put_nowait)
        self._task = asyncio.create_task(self._run())

    def close(self) -> None:
        self._task.cancel()
        self._stop_drawing()

    def _stop_drawing(self) -> None:
        stop, self._stop = self._stop, None
        if stop:
            stop()

    async def _run(self) -> None:
        try:
            while True:
                for _ in range(_EVENTS_A_TURN):
                    if finished := await self._handle(await self._events.get()):
                        self._listener(finished)
                        return
                await asyncio.sleep(0)
        except Exception as error:
            self._stop_drawing()
            self._listener(error.with_traceback(None))

    async def _handle(self, event: Event) -> Finished | None:
        if isinstance(event, Exception):
            raise event
        if isinstance(event, Progress):
            self._prompt = event
            if self._request.report_progress:
                self._listener(event)
        elif isinstance(event, Finished):
            values = self._watch.finish(is_cut=event.reason in ("limit", "context"))
            if await self._all_pass(values, may_be_cut=event.reason == "word"):
                await self._send(len(self._tokens))
                return self._as_sent(event)
        elif self._is_warmed and self._has_passed:
            self._is_warmed = False
            self._draw_on()
        else:
            self._first_token_at = self._first_token_at or time.perf_counter()
            self._tokens.append(event)
            if await self._all_pass(self._watch.feed(event.text, len(self._tokens) - 1), may_be_cut=False):
                held_from = self._watch.held_from
                await self._send(len(self._tokens) if held_from is None else held_from)
        return None

    async def _all_pass(self, values: list[Value], *, may_be_cut: bool) -> bool:
        for value in values:
            async with self._turn:
                fault = await asyncio.get_running_loop().run_in_executor(_checkers, partial(_fault, value, may_be_cut))
            if fault:
                self._redraw(value, fault)
                return False
            self._has_passed = True
        return True

    def _redraw(self, value: Value, fault: str) -> None:
        if value.start < self._sent:
            raise RequestError(f"{value.subject} {fault} and was already sent; ask again, or do not stream")
        if self._has_passed and self._failed and value.start > self._failed[-1].start:  # a later call
            self._failed.clear()
        if len(self._failed) == MOST_REDRAWS:
            draws = f"in the last of {1 + MOST_REDRAWS} draws"
            raise RequestError(f"{value.subject} {fault}, {draws}; state that rule in the prompt, or leave it out")
        is_repeat = any(value.text == earlier.text for earlier in self._failed)
        self._is_warmed = self._is_warmed or is_repeat or _is_greedy(self._request.sampling)
        self._has_passed = False
        self._failed.append(value)
        self._attempt += 1
        del self._tokens[value.start :]
        self._watch = self._new_watch()
        self._watch.feed("".join(token.text for token in self._tokens), value.start)
        self._draw_on()

    def _draw_on(self) -> None:
        """Starts anew after the tokens that stand. Their KV is in the cache."""
        self._stop_drawing()
        self._events = asyncio.Queue()
        request = replace(
            self._request,
            stream=True,
            report_progress=False,
            prompt_logprobs=False,
            sampling=_warmed(self._request.sampling) if self._is_warmed else self._request.sampling,
            redraw=Redraw(tuple(token.id for token in self._tokens), self._attempt),
        )
        self._stop = self._start(request, self._events.put_nowait)

    async def _send(self, end: int) -> None:
        while self._request.stream and self._sent < end:
            token = self._tokens[self._sent]
            self._tokens[self._sent] = token._replace(logprobs=None)
            self._sent += 1
            self._listener(token)
            if self._sent % _EVENTS_A_TURN == 0:
                await asyncio.sleep(0)

    def _as_sent(self, last: Finished) -> Finished:
        """Describes the tokens that the client gets. The time includes the draws that it does not."""
        finished = replace(last, logprobs=[token.logprobs for token in self._tokens if token.logprobs])
        if not self._attempt:
            return finished
        return replace(
            finished,
            text="".join(token.text for token in self._tokens),
            cached_tokens=self._prompt.cached,
            prompt_seconds=self._prompt.seconds,
            prompt_logprobs=self._prompt.prompt_logprobs or [],
            generation_seconds=time.perf_counter() - self._first_token_at,
        )


def _fault(value: Value, may_be_cut: bool) -> str:
    try:
        return str(run_isolated("fault_in", value.schema, value.text, may_be_cut, seconds=CHECK_SECONDS).result)
    except OverLimitError:
        limits = f"{CHECK_SECONDS} s and {MOST_BYTES >> 20} MiB"
        raise RequestError(f"{value.subject} cannot be checked in {limits}; simplify its patterns and unions") from None


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.top_k == 1 or (sampling.temperature <= 0 and sampling.dynatemp_range <= 0)


def _warmed(sampling: Sampling) -> Sampling:
    """Makes room for chance, without which a new key would draw the same again. A greedy request stays repeatable."""
    usual = Sampling()
    return replace(
        sampling,
        temperature=max(sampling.temperature, usual.temperature),
        top_k=usual.top_k,
        top_p=usual.top_p,
        min_p=usual.min_p,
        seed=0 if sampling.seed is None and _is_greedy(sampling) else sampling.seed,
    )
