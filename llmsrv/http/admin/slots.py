"""The slots' state, their save, restore and erase, and the saved files."""

import time

from msgspec import Struct
from quart import Blueprint, Response, request

from llmsrv.engine.service.slot_actions import SlotActions
from llmsrv.http.admin.slot_views import described, in_brief
from llmsrv.http.api.fields import Salt
from llmsrv.http.api.reports import workers_json
from llmsrv.http.body import SHAPES, read_body, read_optional_body
from llmsrv.http.caller import caller
from llmsrv.http.current_model import (
    asked_name,
    check_started,
    hold_model,
    named_entry,
    readable_card,
    registry,
    switches,
)
from llmsrv.http.responses import Json, json_reply
from llmsrv.kv.tenants import salt_digest
from llmsrv.runtime.entry import Entry
from llmsrv.runtime.parked_slots import check_parked_slot, parked_views
from llmsrv.runtime.saved_slots import SavedSlots
from llmsrv.system.errors import NotEnabledError, RequestError, UnavailableError

routes = Blueprint("slots", __name__)

_NO_ACTIONS = "slot actions are off; start the server with --slot-save-path"
_TOTALS = (
    *("generated_tokens", "prompt_tokens", "cached_tokens", "shifts", "preemptions"),
    *("prefill_tokens", "prefill_seconds"),
)


class Erasure(Struct):
    id_conversation: str | None = None  # that the slot must hold


class SlotFile(Struct):
    filename: str
    id_conversation: str | None = None  # that a save expects
    cache_salt: Salt | None = None  # that a restore is for, in place of the file's


def check_monitoring() -> None:
    check_started()
    if not switches().slots:
        raise NotEnabledError("slot monitoring is off; start the server with --slots")


@routes.get("/slots")
async def list_slots() -> Response:
    """List the slots, with no text."""
    check_monitoring()
    entry = named_entry()
    card = await readable_card(entry)
    await registry().wait_until_parked(entry)
    if card and not entry.model:
        return json_reply([described(view, card) for view in parked_views(entry, caller().tenant)])
    model = entry.model or await hold_model()
    if request.args.get("fail_on_no_slot", "0") not in ("", "0") and model.snapshot().busy_slots == model.card.slots:
        raise UnavailableError("no slot available")
    return json_reply([described(view, model.card) for view in model.slot_views(caller().tenant)])


@routes.get("/slots/overview")
async def overview() -> Response:
    """Give what a monitor shows: each slot in brief, the queue, the pool and running totals."""
    check_monitoring()
    models = registry()
    if not models.is_router:
        return json_reply(_overview_of(named_entry()))
    entry = named_entry() if asked_name() else max(models.entries, key=_activity, default=None)
    listed = [_in_brief(each) for each in models.entries if not each.offer.hidden]
    return json_reply((_overview_of(entry) if entry else _overview_of_none("")) | {"models": listed})


def _activity(entry: Entry) -> tuple[bool, bool, float]:
    return entry.model is not None, entry is registry().default, entry.card.loaded_at if entry.card else 0


def _in_brief(entry: Entry) -> Json:
    requests = {"n_running": entry.holders, "n_waiting": len(entry.waiters)}
    return {"id": entry.name, "state": entry.state, "n_bytes": entry.memory.total()} | requests


def _overview_of_none(name: str) -> Json:
    totals = dict.fromkeys(_TOTALS, 0)
    pages = {"active": 0, "idle": 0, "free": 0}
    empty: Json = {"n_ctx": 0, "seconds": 0, "n_queued": 0, "slots": [], "workers": []}
    return {"model": name, "state": "unloaded", "pages": pages, "totals": totals} | empty


def _overview_of(entry: Entry) -> Json:
    if not (model := entry.model):
        return _overview_of_none(entry.name) | {"state": entry.state}
    snapshot = model.snapshot()
    stats, free, idle = snapshot.stats, snapshot.free_pages, snapshot.idle_pages
    return {
        "model": model.card.name,
        "state": entry.state,
        "n_ctx": model.card.context_length,
        "seconds": time.time() - model.card.loaded_at,
        "n_queued": snapshot.queued,
        "pages": {"active": max(0, snapshot.pages - free - idle), "idle": idle, "free": free},
        "totals": {name: getattr(stats, name) for name in _TOTALS},
        "slots": [in_brief(view) for view in model.slot_views(caller().tenant)],
        "workers": workers_json(snapshot.workers),
    }


def _check_actions() -> None:
    if not named_entry().offer.spec.slot_save_path:
        raise NotEnabledError(_NO_ACTIONS)


async def _actions() -> SlotActions:
    _check_actions()
    actions = (await hold_model()).slot_actions
    if actions is None:
        raise NotEnabledError(_NO_ACTIONS)
    return actions


def _saved_slots(entry: Entry) -> SavedSlots:
    if not (path := entry.offer.spec.slot_save_path):
        raise NotEnabledError(_NO_ACTIONS)
    return SavedSlots(path, entry.parked.fingerprint)


async def _files() -> SlotActions | SavedSlots:
    """Gives the folder, and loads nothing. A router's request that names no model gets the shared one."""
    if not asked_name() and (shared := registry().rules.slot_save_path):
        return SavedSlots(shared)
    entry = named_entry()
    return await _actions() if entry.model and not entry.leaving else _saved_slots(entry)


@routes.post("/slots/<slot>")
async def act(slot: str) -> Response:
    """Save, restore or erase a slot."""
    if not registry().is_router:  # a router may yet find the name in the body
        _check_actions()
    action, tenant = request.args.get("action"), caller().tenant
    try:
        number = int(slot)
    except ValueError:
        raise RequestError("a slot's id must be a whole number; GET /slots lists them") from None
    if action == "erase":
        conversation = (await read_optional_body(Erasure)).id_conversation
        _check_actions()
        erased = await registry().erase(named_entry(), number, tenant, conversation)
        return json_reply({"id_slot": number, "n_erased": erased})
    if action not in ("save", "restore"):
        raise RequestError("`action` must be save, restore or erase")
    body = await read_body(SlotFile)
    if not (entry := named_entry()).model:  # so that nothing is evicted for a refusal
        await _saved_slots(entry).check(body.filename, tenant, must_exist=action == "restore")
        check_parked_slot(entry, number)
    actions, started = await _actions(), time.perf_counter()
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
        for each in await (await _files()).listing(caller().tenant)
    ]
    return json_reply({"files": files})


@routes.delete("/slots/files/<path:name>")
async def delete_file(name: str) -> Response:
    """Delete a saved slot file."""
    await (await _files()).delete(name, caller().tenant)
    return json_reply({"filename": name, "deleted": True})
