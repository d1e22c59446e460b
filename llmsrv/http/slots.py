"""The slots' state."""

from quart import Blueprint, Response, request

from llmsrv.engine.sequence import Sequence
from llmsrv.errors import UnavailableError
from llmsrv.http.generation import settings_json
from llmsrv.http.state import served
from llmsrv.http.wire import Json, json_reply
from llmsrv.kv.slots import Slot

routes = Blueprint("slots", __name__)


@routes.get("/slots")
async def list_slots() -> Response:
    # Read from outside the engine thread, and so at once even during a long step, at the price of being a step behind.
    engine = served().service.engine
    if request.args.get("fail_on_no_slot", "0") not in ("", "0") and not engine.slots.idle:
        raise UnavailableError("no slot available")
    latest = dict(engine.scheduler.latest)
    return json_reply([_describe(slot, latest.get(slot), engine.settings.window) for slot in engine.slots.all])


def _describe(slot: Slot, sequence: Sequence | None, window: int) -> Json:
    busy = slot.running is not None
    described = {
        "id": slot.number,
        "n_ctx": window,
        "speculative": False,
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
