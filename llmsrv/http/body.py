"""Reads a request's JSON body into a checked shape."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Struct
from quart import Response, request

from llmsrv.http import json_input, uploads
from llmsrv.http.abilities import Need
from llmsrv.http.caller import caller, off_loop
from llmsrv.http.current_model import check_started, hold_model, registry
from llmsrv.http.request_record import record
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import RequestError

T = TypeVar("T")
View = Callable[[], Awaitable[Response]]

SHAPES: dict[object, Any] = {}  # of each view's body, for the OpenAPI document


class _Anything(Struct):
    pass


def takes(
    shape: type[T], need: Need | None = None
) -> Callable[[Callable[[T, LoadedModel], Awaitable[Response]]], View]:
    """Makes a view of a function that is given the checked body, and the model that it names."""

    def decorate(answer: Callable[[T, LoadedModel], Awaitable[Response]]) -> View:
        @wraps(answer)
        async def view() -> Response:
            check_started()
            fields = await read_body(shape)
            return await answer(fields, await hold_model(need))

        SHAPES[view] = shape
        return view

    return decorate


async def read_body(shape: type[T]) -> T:
    """Reads the body as JSON whatever its Content-Type, since plain `curl -d` calls it a form."""
    return await take_body(await _upload().take(), shape)


async def read_optional_body(shape: type[T]) -> T:
    """Reads a request that needs no body. Without one, every field has its default."""
    data = await _upload().take()
    return await take_body(data, shape) if data else shape()


async def read_model_name() -> None:
    """Reads a router's request that needs no body, in case it has one with `model`."""
    if registry().is_router:
        await read_optional_body(_Anything)


async def read_list(shape: Any) -> Any:
    """Reads a body that is a JSON array, as few are."""
    return await take_body(await _upload().take(), shape, is_list=True)


def _upload() -> uploads.Upload:
    return cast(dict[str, uploads.Upload], request.scope)[uploads.SCOPE_KEY]


async def take_body(data: bytearray, shape: type[T], *, is_list: bool = False) -> T:
    """Parses a body at the caller's cost, and empties `data`."""
    size = caller().body_bytes = len(data)
    record().field_names = getattr(shape, "__struct_encode_fields__", ())
    try:
        _charge(size)
        return await off_loop(lambda: _parse(data, shape, is_list=is_list))
    finally:
        caller().account.refund(size)
        with suppress(BufferError):  # an error's traceback may still have a view of it
            data.clear()


def _charge(size: int) -> None:
    caller().account.charge(size, "its body", "send less")


def _parse(data: bytearray, shape: type[T], *, is_list: bool) -> T:
    _charge(json_input.memory_for(data))
    body = json_input.load(data)
    if is_list:
        return as_shape(body, shape)
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    caller().model = body.get("model")
    return as_shape({name: whole(value) for name, value in body.items()}, shape)


def as_shape(value: object, shape: type[T], where: str = "") -> T:
    """Checks the body, or the part of it that is at `where`. A field of its own that is null counts as absent."""
    if isinstance(value, dict):
        value = {name: each for name, each in value.items() if each is not None}
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        problem, field = re.fullmatch(r"(.*?)(?: - at `\$\.([^`]*)`)?", str(error), re.DOTALL).groups()  # type: ignore[union-attr]
        path = ".".join(filter(None, (where, field)))
        raise RequestError(f"{f'`{path}`' if path else 'the body'} is wrong: {problem[:300]}") from error


def whole(value: Any) -> Any:
    """Turns 40.0 into 40, since sliders in clients send counts as floats."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
