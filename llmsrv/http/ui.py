"""The bundled web page. Its few small files are read once, since Quart's static files go through a thread pool."""

from functools import cache
from importlib.resources import files
from pathlib import Path

from quart import Blueprint, Response, send_from_directory

routes = Blueprint("ui", __name__)

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@cache
def _content(name: str) -> bytes:
    return files("llmsrv.webui").joinpath(name).read_bytes()


@routes.get("/")
@routes.get("/<any('index.html', 'chat.js', 'style.css'):name>")
async def page(name: str = "index.html") -> Response:
    return Response(_content(name), content_type=f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8", headers=_HEADERS)


def folder_routes(folder: Path) -> Blueprint:
    """Another page, from `--path`."""
    blueprint = Blueprint("folder", __name__)

    @blueprint.get("/")
    @blueprint.get("/<path:name>")
    async def file(name: str = "") -> Response:
        return await send_from_directory(folder, name + "index.html" if name[-1:] in ("", "/") else name)

    return blueprint
