"""A router's routes that load, unload, download and delete models, and its events."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated

from msgspec import Meta, Struct
from quart import Blueprint, Response, current_app

from llmsrv.http.api.model_list import bytes_json, status_json
from llmsrv.http.body import SHAPES, read_body
from llmsrv.http.current_model import asked_name, registry, switches
from llmsrv.http.responses import Json, json_reply
from llmsrv.http.streams import PING_SECONDS, event
from llmsrv.runtime.card import as_text
from llmsrv.runtime.events import Event
from llmsrv.runtime.registry import Registry
from llmsrv.system.errors import ForbiddenError, NotFoundError, RequestError

routes = Blueprint("models", __name__)


class ModelName(Struct):
    model: Annotated[str, Meta(min_length=1)]


def _router() -> Registry:
    if not registry().is_router:
        raise NotFoundError("this server has one model; start it with --models-dir, or with -m for each")
    return registry()


def _success() -> Response:
    return json_reply({"success": True})


@routes.post("/models/load")
async def load() -> Response:
    """Start to load a model."""
    models = _router()
    models.load(models.find((await read_body(ModelName)).model))
    return _success()


@routes.post("/models/unload")
async def unload() -> Response:
    """Unload a model once its running requests have ended, or cancel its download."""
    models, name = _router(), (await read_body(ModelName)).model
    if download := models.downloads.running.get(name):
        download.is_cancelled = True
    if not download or models.knows(name):
        await models.unload(models.find(name))
    return _success()


@routes.post("/models")
async def download() -> Response:
    """Start to download a GGUF model from Hugging Face."""
    models = _router()
    if not switches().downloads:
        raise ForbiddenError("clients may not download models; start the server with --models-download")
    models.download((await read_body(ModelName)).model)
    return _success()


SHAPES.update(dict.fromkeys((load, unload, download), ModelName))


@routes.delete("/models")
async def delete() -> Response:
    """Delete a downloaded model."""
    models = _router()
    if not switches().deletions:
        raise ForbiddenError("clients may not delete models; start the server with --models-delete")
    if not (name := asked_name()):
        raise RequestError("the query names no model; add ?model=NAME")
    await models.delete(models.find(name))
    return _success()


@routes.get("/models/sse")
async def events() -> Response:
    """Stream what happens to the models."""
    seconds: int = current_app.extensions[PING_SECONDS]
    happenings = _router().events.listen(seconds if seconds > 0 else None)

    async def chunks() -> AsyncIterator[bytes]:
        async with aclosing(happenings):
            async for each in happenings:
                yield event(_event_json(each)) if each else b":\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Response(chunks(), content_type="text/event-stream", headers=headers)


def _event_json(happened: Event) -> Json:
    described: Json = {"model": happened.model, "event": happened.kind}
    if happened.state and happened.stage:
        described["data"] = {"status": happened.state} | status_json(happened.state, happened.stage, happened.failure)
    elif happened.kind == "download_progress":
        described["data"] = bytes_json(happened.model, happened.done, happened.total)
    elif happened.failure:
        described["data"] = {"error": as_text(happened.failure)}
    return described
