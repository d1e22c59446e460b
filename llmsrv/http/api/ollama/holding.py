"""Finds a request's model, and does what its `keep_alive` asks."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import TypeVar

from quart import Response

from llmsrv.http.api.ollama.bodies import OllamaFields
from llmsrv.http.api.ollama.durations import keep_alive_seconds
from llmsrv.http.api.ollama.names import name_in_reply
from llmsrv.http.api.ollama.replies import Layout, nothing_written
from llmsrv.http.body import SHAPES, View, read_body
from llmsrv.http.current_model import current_model
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import ConflictError

T = TypeVar("T")


def reads(shape: type[T]) -> Callable[[Callable[[T], Awaitable[Response]]], View]:
    """Makes a view of a function that is given the checked body, and finds its model by itself."""

    def decorate(answer: Callable[[T], Awaitable[Response]]) -> View:
        @wraps(answer)
        async def view() -> Response:
            return await answer(await read_body(shape))

        SHAPES[view] = shape
        return view

    return decorate


async def held_model(body: OllamaFields) -> LoadedModel:
    keep_alive_seconds(body.keep_alive)
    return current_model()


async def load_or_unload(body: OllamaFields, layout: Layout) -> Response:
    """Answers a request that has no prompt."""
    model = await held_model(body)
    if keep_alive_seconds(body.keep_alive) == 0:
        raise ConflictError("`keep_alive` is 0, but this server keeps its one model loaded; stop the server to free it")
    return nothing_written(name_in_reply(body.model, model), layout, "load")
