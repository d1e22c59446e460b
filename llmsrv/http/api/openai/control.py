"""Lets a client end the reasoning of a chat completion while it runs."""

import asyncio
import threading
from typing import Annotated, Literal

from msgspec import Meta, Struct
from quart import Blueprint, Response, current_app

from llmsrv.engine.request import Request
from llmsrv.http.body import SHAPES, read_body
from llmsrv.http.caller import caller
from llmsrv.http.responses import json_reply

routes = Blueprint("control", __name__)

_Running = dict[tuple[str, str], threading.Event | None]  # by tenant and id


class Control(Struct):
    id: Annotated[str, Meta(min_length=1)]
    action: Literal["reasoning_end"]


def note_running(completion_id: str, request: Request) -> None:
    """Lets the caller's tenant find a completion, for as long as this connection's task lives."""
    running, key, task = _running(), (caller().tenant.name, completion_id), asyncio.current_task()
    assert task
    running[key] = request.reasoning.end_now if request.reasoning else None
    task.add_done_callback(lambda _: running.pop(key))


def _running() -> _Running:
    running: _Running = current_app.extensions.setdefault("llmsrv.completions", {})
    return running


@routes.post("/v1/chat/completions/control")
async def control() -> Response:
    """End the reasoning of a chat completion that is running."""
    fields = await read_body(Control)  # and no model is held, since its own may be closed to new requests
    running, key = _running(), (caller().tenant.name, fields.id)
    if key not in running:
        return json_reply({"success": False, "message": "no active completion has this id; it may have finished"})
    if (end_now := running[key]) is None:
        problem = "reasoning control is not enabled for this completion; send it with `reasoning_control` set to true"
        return json_reply({"success": False, "message": problem})
    end_now.set()
    return json_reply({"success": True})


SHAPES[control] = Control
