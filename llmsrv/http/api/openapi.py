"""The OpenAPI document, made from the routes and from the shapes that check their bodies."""

import inspect
import re
from typing import Any

import msgspec
from quart import Blueprint, Quart, Response, current_app

from llmsrv import __version__
from llmsrv.http.body import SHAPES
from llmsrv.http.responses import Json, json_reply

routes = Blueprint("openapi", __name__)

_PLACEHOLDER = re.compile(r"<(?:\w+:)?(\w+)>")
_PARAMETERS: dict[str, Json] = {
    "slot": {"type": "integer", "minimum": 0},
    "name": {"type": "string"},
    "response_id": {"type": "string"},
}
_QUERIES: dict[str, list[Json]] = {
    "slots.act": [
        {"name": "action", "in": "query", "required": True, "schema": {"enum": ["save", "restore", "erase"]}}
    ],
    "slots.list_slots": [{"name": "fail_on_no_slot", "in": "query", "schema": {"enum": ["0", "1"]}}],
    "open.models": [{"name": "reload", "in": "query", "schema": {"enum": ["0", "1"]}}],
    "models.delete": [{"name": "model", "in": "query", "required": True, "schema": {"type": "string"}}],
}
_OTHER_KINDS = {"metrics.metrics": "text/plain", "models.events": "text/event-stream"}


class _Problem(msgspec.Struct):
    code: int
    message: str
    type: str


class Error(msgspec.Struct):
    error: _Problem


class OllamaError(msgspec.Struct):
    error: str


@routes.get("/openapi.json")
async def openapi() -> Response:
    """This document."""
    return json_reply(document(current_app))


def document(app: Quart) -> Json:
    shapes = [Error, OllamaError, *dict.fromkeys(SHAPES.values())]
    schemas, components = msgspec.json.schema_components(shapes, ref_template="#/components/schemas/{name}")
    references = dict(zip(shapes, schemas, strict=True))
    paths: dict[str, Json] = {}
    for rule in app.url_map.iter_rules():
        view = app.view_functions[rule.endpoint]
        if view.__doc__ and not rule.websocket:  # a view with no summary is not part of the API
            for method in sorted((rule.methods or set()) - {"HEAD", "OPTIONS"}):
                operation = _operation(rule.endpoint, sorted(rule.arguments), view, references)
                paths.setdefault(_PLACEHOLDER.sub(r"{\1}", rule.rule), {})[method.lower()] = operation
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "key": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "llmsrv", "version": __version__},
        "paths": dict(sorted(paths.items())),
        "components": {"schemas": components, "securitySchemes": schemes},
        "security": [{}, {"bearer": []}, {"key": []}],
    }


def _operation(endpoint: str, arguments: list[str], view: Any, references: dict[type, Json]) -> Json:
    shape = SHAPES.get(view)
    streams = shape is not None and hasattr(shape, "stream")
    kinds = [_OTHER_KINDS.get(endpoint, "application/json")]
    is_ollama = endpoint.startswith("ollama_")
    if streams:
        kinds.append("application/x-ndjson" if is_ollama else "text/event-stream")
    error = references[OllamaError if is_ollama else Error]
    in_path = [{"name": name, "in": "path", "required": True, "schema": _PARAMETERS[name]} for name in arguments]
    operation = {
        "summary": inspect.cleandoc(view.__doc__),
        "tags": [endpoint.partition(".")[0]],
        "parameters": in_path + _QUERIES.get(endpoint, []),
        "responses": {
            "200": {"description": "Done.", "content": {kind: {} for kind in kinds}},
            "default": {"description": "The cause and the fix.", "content": _json(error)},
        },
    }
    return operation | {"requestBody": {"content": _json(references[shape])}} if shape else operation


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
