"""The slots' state, their save, restore and erase, and the saved files."""

import time

import anyio.to_thread
from msgspec import Struct
from quart import Blueprint, Response, request

from llmsrv.engine.core import Engine
from llmsrv.engine.sequence import Sequence
from llmsrv.engine.slot_actions import SlotActions
from llmsrv.errors import NotEnabledError, RequestError, UnavailableError
from llmsrv.http.body import SHAPES, read_body
from llmsrv.http.reports import settings_json, workers_json
from llmsrv.http.state import Served, served
from llmsrv.http.wire import Json, json_reply
from llmsrv.kv.slots import Slot

routes = Blueprint("slots", __name__)


class SlotFile(Struct):
    filename: str


def monitored() -> Served:
    state = served()
    if not state.features.slots:
        raise NotEnabledError("slot monitoring is off; start the server with --slots")
    return state


@routes.get("/slots")
async def list_slots() -> Response:
    """Each slot's state, with no text."""
    # Read from outside the engine thread, and so at once even during a long step, at the price of being a step behind.
    engine = monitored().service.engine
    if request.args.get("fail_on_no_slot", "0") not in ("", "0") and not engine.slots.idle:
        raise UnavailableError("no slot available")
    latest = dict(engine.scheduler.latest)
    return json_reply([_describe(slot, latest.get(slot), engine) for slot in engine.slots.all])


def _describe(slot: Slot, sequence: Sequence | None, engine: Engine) -> Json:
    busy = slot.running is not None
    described = {
        "id": slot.number,
        "n_ctx": engine.settings.window,
        "speculative": engine.speculator.enabled,
        "is_processing": busy,
        "n_tokens": sequence.held if sequence and busy else len(slot.tokens),
    }
    if sequence is None:
        return described
    limit, decoded = sequence.request.max_tokens, len(sequence.generation.tokens)
    progress = {
        "has_next_token": busy,
        "has_new_line": sequence.generation.has_new_line,
        "n_remain": -1 if limit is None else limit - decoded,
        "n_decoded": decoded,
    }
    return described | {"id_task": sequence.id, "params": settings_json(sequence.request), "next_token": [progress]}


@routes.get("/slots/overview")
async def overview() -> Response:
    """What a monitor shows: each slot in brief, the queue, the pool and running totals."""
    state = monitored()
    engine = state.service.engine
    stats, cache, latest = engine.stats, engine.cache, dict(engine.scheduler.latest)
    free, idle = cache.pool.free, cache.idle_pages
    return json_reply(
        {
            "model": state.card.name,
            "n_ctx": state.window,
            "seconds": time.time() - state.card.loaded_at,
            "n_queued": len(engine.scheduler.queued),
            "pages": {"active": max(0, engine.settings.pages - free - idle), "idle": idle, "free": free},
            "totals": {
                "generated_tokens": stats.generated_tokens,
                "prompt_tokens": stats.prompt_tokens,
                "cached_tokens": stats.cached_tokens,
                "shifts": stats.shifts,
                "preemptions": stats.preemptions,
            },
            "slots": [_in_brief(slot, latest.get(slot)) for slot in engine.slots.all],
            "workers": workers_json(engine),
        }
    )


def _in_brief(slot: Slot, sequence: Sequence | None) -> Json:
    held = len(slot.tokens)
    state, dropped = "idle" if held else "empty", len(slot.history) - held
    if sequence and slot.running is not None:
        held, dropped = sequence.held, sequence.dropped
        state = "waiting" if sequence.lease is None else "reading" if sequence.gap > 1 else "writing"
    decoded = len(sequence.generation.tokens) if sequence else 0
    seconds = sequence.last_token_at - sequence.first_token_at if sequence else 0
    return {
        "id": slot.number,
        "state": state,
        "n_tokens": held,
        "n_decoded": decoded,
        "tokens_per_second": round((decoded - 1) / seconds, 1) if decoded > 1 and seconds > 0 else 0,
        "n_shifts": dropped // sequence.discard if sequence and dropped > 0 else 0,
    }


def _actions() -> SlotActions:
    actions = served().slot_actions
    if actions is None:
        raise NotEnabledError("slot actions are off; start the server with --slot-save-path")
    return actions


@routes.post("/slots/<slot>")
async def act(slot: str) -> Response:
    """Save, restore or erase a slot."""
    actions, action = _actions(), request.args.get("action")
    try:
        number = int(slot)
    except ValueError:
        raise RequestError("a slot's id must be a whole number; GET /slots lists them") from None
    if action == "erase":
        return json_reply({"id_slot": number, "n_erased": await actions.erase(number)})
    if action not in ("save", "restore"):
        raise RequestError("`action` must be save, restore or erase")
    name, started = (await read_body(SlotFile)).filename, time.perf_counter()
    if action == "save":
        counts = dict(zip(("n_saved", "n_written"), await actions.save(number, name), strict=True))
    else:
        counts = dict(zip(("n_restored", "n_read", "n_computed"), await actions.restore(number, name), strict=True))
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
        }
        for each in await anyio.to_thread.run_sync(_actions().folder.listing)
    ]
    return json_reply({"files": files})


@routes.delete("/slots/files/<path:name>")
async def delete_file(name: str) -> Response:
    """Delete a saved slot file."""
    await anyio.to_thread.run_sync(_actions().folder.delete, name)
    return json_reply({"filename": name, "deleted": True})
