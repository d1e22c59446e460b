"""The bundled web page. Its few small files are read once, since Quart's static files go through a thread pool."""

import hashlib
from functools import cache
from importlib.resources import files
from pathlib import Path

from quart import Blueprint, Response, request, send_from_directory
from werkzeug.exceptions import NotFound

from llmsrv.http.ui.connection import converse

routes = Blueprint("ui", __name__)
routes.add_websocket("/ui/socket", view_func=converse)

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types rendered",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Reads the page's files, and gives each one's content and ETag."""
    shown = [each for each in files("llmsrv.webui").iterdir() if each.name.rpartition(".")[2] in _TYPES]
    contents = {each.name: each.read_bytes() for each in shown}
    return {name: (content, hashlib.sha256(content).hexdigest()[:16]) for name, content in contents.items()}


@routes.get("/")
@routes.get("/index.html")
async def page() -> Response:
    return await asset("index.html")


@routes.get("/ui/<name>")
async def asset(name: str) -> Response:
    if name not in _files():
        raise NotFound
    content, tag = _files()[name]
    unchanged = request.if_none_match.contains_weak(tag)
    kind = f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8"
    headers = _HEADERS | {"ETag": f'"{tag}"'}
    return Response(b"" if unchanged else content, 304 if unchanged else 200, headers, content_type=kind)


def folder_routes(folder: Path) -> Blueprint:
    """Serves the folder of `--path` in place of the bundled page."""
    blueprint = Blueprint("folder", __name__)

    @blueprint.get("/")
    @blueprint.get("/<path:name>")
    async def file(name: str = "") -> Response:
        return await send_from_directory(folder, name + "index.html" if name[-1:] in ("", "/") else name)

    return blueprint
