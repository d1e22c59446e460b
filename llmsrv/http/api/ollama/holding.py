"""Finds a request's model, and does what its `keep_alive` asks."""

import time
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import TypeVar

from quart import Response

from llmsrv.http.abilities import Need
from llmsrv.http.api.ollama.bodies import OllamaFields
from llmsrv.http.api.ollama.durations import keep_alive_seconds
from llmsrv.http.api.ollama.names import name_in_reply
from llmsrv.http.api.ollama.replies import Layout, nothing_written
from llmsrv.http.body import SHAPES, View, read_body
from llmsrv.http.caller import caller
from llmsrv.http.current_model import check_started, hold_model, named_entry, registry
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import ConflictError

T = TypeVar("T")


def reads(shape: type[T]) -> Callable[[Callable[[T], Awaitable[Response]]], View]:
    """Makes a view of a function that is given the checked body, and finds its model by itself."""

    def decorate(answer: Callable[[T], Awaitable[Response]]) -> View:
        @wraps(answer)
        async def view() -> Response:
            check_started()
            return await answer(await read_body(shape))

        SHAPES[view] = shape
        return view

    return decorate


async def held_model(body: OllamaFields, need: Need | None = None) -> LoadedModel:
    started = time.perf_counter()
    model = await hold_model(need, keep_alive_seconds(body.keep_alive))
    caller().loading_seconds = time.perf_counter() - started
    return model


async def load_or_unload(body: OllamaFields, layout: Layout) -> Response:
    """Answers a request that has no prompt."""
    entry, unloads = named_entry(), keep_alive_seconds(body.keep_alive) == 0
    if unloads and entry.offer.pinned:
        hint = "start it without the pin" if registry().is_router else "start it with --sleep-idle-seconds"
        raise ConflictError(f"`keep_alive` is 0, but this server keeps {entry.name} loaded; {hint}")
    if not unloads or (entry.model and not entry.leaving):
        await held_model(body)
    return nothing_written(name_in_reply(body.model), layout, "unload" if unloads else "load")
