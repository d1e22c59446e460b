"""Routes for those who run the server."""

from quart import Blueprint, Response

from llmsrv.http.state import served
from llmsrv.http.wire import json_reply

routes = Blueprint("ops", __name__)


@routes.get("/health")
@routes.get("/v1/health")
async def health() -> Response:
    served()
    return json_reply({"status": "ok"})
