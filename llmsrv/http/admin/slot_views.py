"""The slots as one tenant sees them. Of another tenant's it learns only whether they are busy or idle.

They are read from outside the engine thread, and so at once even during a long step, but may be a step behind.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from llmsrv.engine.sequence import Sequence, Summary
from llmsrv.engine.step_loop import Engine
from llmsrv.http.api.reports import settings_json
from llmsrv.http.responses import Json
from llmsrv.kv.slots import Slot
from llmsrv.kv.tenants import Tenant

State = Literal["writing", "reading", "waiting", "busy", "idle", "empty"]


class SlotView(NamedTuple):
    number: int
    state: State  # "busy" is with another tenant's request
    tokens: int
    dropped: int
    conversation: str | None
    request: Summary | None  # the tenant's own: the one that it has, or last had

    @property
    def is_processing(self) -> bool:
        return self.state not in ("idle", "empty")


def slot_views(engine: Engine, tenant: Tenant) -> list[SlotView]:
    views = [_own_view(slot, engine.scheduler.latest.get(slot)) for slot in engine.slots.of(tenant.space)]
    others = [slots for space, slots in list(engine.slots.spaces.items()) if space != tenant.space]
    for view in views if others else ():
        if view.state == "empty" and any(slots[view.number].contents.tokens for slots in others):
            views[view.number] = view._replace(state="idle")
    for number in _busy_with_others(views, others):
        views[number] = views[number]._replace(state="busy")
    return views


def _busy_with_others(views: list[SlotView], others: list[list[Slot]]) -> Iterator[int]:
    """Two tenants may be running under one number. One then shows in another slot, so that the count is right."""
    free = {view.number: None for view in views if not view.is_processing}
    displaced = 0
    for number in (slot.number for slots in others for slot in slots if slot.running):
        if number in free:
            del free[number]
            yield number
        else:
            displaced += 1
    yield from list(free)[:displaced]


def _own_view(slot: Slot, latest: Sequence | Summary | None) -> SlotView:
    if isinstance(latest, Sequence):
        state: State = "waiting" if latest.block_table is None else "reading" if latest.gap > 1 else "writing"
        return SlotView(slot.number, state, latest.held, latest.dropped, latest.conversation or None, latest.summary())
    contents = slot.contents
    held = len(contents.tokens)
    return SlotView(slot.number, "idle" if held else "empty", held, len(contents.history) - held, contents.id, latest)


def described(view: SlotView, engine: Engine) -> Json:
    """Gives a slot as llama-server's /slots does."""
    facts = {
        "id": view.number,
        "n_ctx": engine.settings.context_length,
        "speculative": engine.speculator.enabled,
        "is_processing": view.is_processing,
        "n_tokens": view.tokens,
        "id_conversation": view.conversation,
    }
    if (request := view.request) is None:
        return facts
    limit = request.settings.max_tokens
    progress = {
        "has_next_token": view.is_processing and view.state != "busy",
        "has_new_line": request.has_new_line,
        "n_remain": -1 if limit is None else limit - request.made,
        "n_decoded": request.made,
    }
    return facts | {"id_task": request.id, "params": settings_json(request.settings), "next_token": [progress]}


def in_brief(view: SlotView) -> Json:
    request = view.request
    made, seconds = (request.made, request.seconds) if request else (0, 0)
    return {
        "id": view.number,
        "state": view.state,
        "n_tokens": view.tokens,
        "id_conversation": view.conversation,
        "n_decoded": made,
        "tokens_per_second": round((made - 1) / seconds, 1) if made > 1 and seconds > 0 else 0,
        "n_shifts": view.dropped // request.discard if request and view.dropped > 0 else 0,
    }
