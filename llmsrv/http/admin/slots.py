"""The slots' state, their save, restore and erase, and the saved files."""

import time

from msgspec import Struct
from quart import Blueprint, Response, request

from llmsrv.engine.service.slot_actions import SlotActions
from llmsrv.http.admin.slot_views import described, in_brief
from llmsrv.http.api.fields import Salt
from llmsrv.http.api.reports import workers_json
from llmsrv.http.body import SHAPES, read_body
from llmsrv.http.caller import caller
from llmsrv.http.current_model import current_model, switches
from llmsrv.http.responses import Json, json_reply
from llmsrv.kv.tenants import salt_digest
from llmsrv.runtime.loaded_model import LoadedModel
from llmsrv.system.errors import NotEnabledError, RequestError, UnavailableError

routes = Blueprint("slots", __name__)


class SlotFile(Struct):
    filename: str
    id_conversation: str | None = None  # that a save expects
    cache_salt: Salt | None = None  # that a restore is for, in place of the file's


def monitored() -> LoadedModel:
    model = current_model()
    if not switches().slots:
        raise NotEnabledError("slot monitoring is off; start the server with --slots")
    return model


@routes.get("/slots")
async def list_slots() -> Response:
    """List the slots, with no text."""
    model = monitored()
    if request.args.get("fail_on_no_slot", "0") not in ("", "0") and model.snapshot().busy_slots == model.card.slots:
        raise UnavailableError("no slot available")
    return json_reply([described(view, model.card) for view in model.slot_views(caller().tenant)])


@routes.get("/slots/overview")
async def overview() -> Response:
    """Give what a monitor shows: each slot in brief, the queue, the pool and running totals."""
    model = monitored()
    snapshot = model.snapshot()
    stats, free, idle = snapshot.stats, snapshot.free_pages, snapshot.idle_pages
    return json_reply(
        {
            "model": model.card.name,
            "n_ctx": model.card.context_length,
            "seconds": time.time() - model.card.loaded_at,
            "n_queued": snapshot.queued,
            "pages": {"active": max(0, snapshot.pages - free - idle), "idle": idle, "free": free},
            "totals": {
                "generated_tokens": stats.generated_tokens,
                "prompt_tokens": stats.prompt_tokens,
                "cached_tokens": stats.cached_tokens,
                "shifts": stats.shifts,
                "preemptions": stats.preemptions,
            },
            "slots": [in_brief(view) for view in model.slot_views(caller().tenant)],
            "workers": workers_json(snapshot.workers),
        }
    )


def _actions() -> SlotActions:
    actions = current_model().slot_actions
    if actions is None:
        raise NotEnabledError("slot actions are off; start the server with --slot-save-path")
    return actions


@routes.post("/slots/<slot>")
async def act(slot: str) -> Response:
    """Save, restore or erase a slot."""
    actions, action, tenant = _actions(), request.args.get("action"), caller().tenant
    try:
        number = int(slot)
    except ValueError:
        raise RequestError("a slot's id must be a whole number; GET /slots lists them") from None
    if action == "erase":
        return json_reply({"id_slot": number, "n_erased": await actions.erase(number, tenant)})
    if action not in ("save", "restore"):
        raise RequestError("`action` must be save, restore or erase")
    body, started = await read_body(SlotFile), time.perf_counter()
    name = body.filename
    if action == "save":
        tokens, size = await actions.save(number, name, tenant, body.id_conversation)
        counts: Json = {"n_saved": tokens, "n_written": size}
    else:
        restored = await actions.restore(number, name, tenant, salt_digest(body.cache_salt))
        counts = dict(zip(("n_restored", "n_read", "n_computed", "id_conversation"), restored, strict=True))
    timings = {f"{action}_ms": 1000 * (time.perf_counter() - started)}
    return json_reply({"id_slot": number, "filename": name, **counts, "timings": timings})


SHAPES[act] = SlotFile


@routes.get("/slots/files")
async def list_files() -> Response:
    """List the saved slot files."""
    files = [
        {
            "filename": each.name,
            "n_bytes": each.size,
            "modified": each.modified,
            "n_tokens": each.tokens,
            "problem": each.problem,
            "read_only": each.read_only,
        }
        for each in await _actions().listing(caller().tenant)
    ]
    return json_reply({"files": files})


@routes.delete("/slots/files/<path:name>")
async def delete_file(name: str) -> Response:
    """Delete a saved slot file."""
    await _actions().delete(name, caller().tenant)
    return json_reply({"filename": name, "deleted": True})
