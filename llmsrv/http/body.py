"""Reads a request's JSON body into a checked shape."""

import re
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, TypeVar

import anyio.to_thread
import msgspec
import numpy as np
import orjson
from quart import Response, request

from llmsrv.errors import RequestError
from llmsrv.http.state import Served, served

MOST_BODY_BYTES = 32 << 20
MOST_DEPTH = 100
_INLINE_BYTES = 8 << 10  # work on a smaller body takes less time than handing it to a thread
_WORKERS = anyio.CapacityLimiter(4)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))

T = TypeVar("T")
View = Callable[[], Awaitable[Response]]

SHAPES: dict[object, type] = {}  # of each view's body, for the OpenAPI document


def takes(shape: type[T]) -> Callable[[Callable[[T, Served], Awaitable[Response]]], View]:
    """Makes a view of a function that is given the checked body."""

    def decorate(answer: Callable[[T, Served], Awaitable[Response]]) -> View:
        @wraps(answer)
        async def view() -> Response:
            state = served()
            return await answer(await read_body(shape), state)

        SHAPES[view] = shape
        return view

    return decorate


async def read_body(shape: type[T]) -> T:
    """JSON whatever its Content-Type, since plain `curl -d` calls it a form."""
    data = await request.get_data(as_text=False)
    assert isinstance(data, bytes)
    return await off_loop(lambda: parse_body(data, shape))


def parse_body(data: bytes, shape: type[T]) -> T:
    if _is_too_deep(data):
        raise RequestError(f"the body nests deeper than {MOST_DEPTH} levels; flatten it")
    try:
        body = orjson.loads(data.removeprefix(b"\xef\xbb\xbf") or b"{}")
    except orjson.JSONDecodeError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    try:
        return msgspec.convert({name: _whole(value) for name, value in body.items() if value is not None}, shape)
    except msgspec.ValidationError as error:
        problem, field = re.fullmatch(r"(.*?)(?: - at `\$\.([^`]*)`)?", str(error), re.DOTALL).groups()  # type: ignore[union-attr]
        raise RequestError(f"{f'`{field}`' if field else 'the body'} is wrong: {problem[:300]}") from error


async def off_loop(work: Callable[[], T], *, slow: bool = False) -> T:
    """For work that grows with the body, such as tokenizing. `slow` work may take long even on a small body."""
    if slow or len(await request.get_data()) > _INLINE_BYTES:
        return await in_worker(work)
    return work()


async def in_worker(work: Callable[[], T]) -> T:
    return await anyio.to_thread.run_sync(work, limiter=_WORKERS)


def _whole(value: Any) -> Any:
    """Sliders in clients send a count as 40.0."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value


def _is_too_deep(data: bytes) -> bool:
    if data.count(b"[") + data.count(b"{") <= MOST_DEPTH:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    # A depth that would overflow 8 bits has passed the limit on its way.
    return bool(steps.cumsum(dtype=np.int8).max(initial=0) > MOST_DEPTH)
