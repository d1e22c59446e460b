"""The KV pool's map, and defragmentation on request."""

from quart import Blueprint, Response

from llmsrv.backend import PAGE_TOKENS
from llmsrv.engine.step_loop import Engine
from llmsrv.http.admin.slots import monitored
from llmsrv.http.caller import caller
from llmsrv.http.current_model import served
from llmsrv.http.responses import Json, json_reply
from llmsrv.kv.page_map import map_pages

routes = Blueprint("kv", __name__)


@routes.get("/kv")
async def page_map() -> Response:
    """Who holds which pages of the KV pool."""
    space = caller().tenant.space

    def describe(engine: Engine) -> Json:
        own = [each for each in engine.scheduler.running if each.root.tenant == space]
        tables = {each.slot.number: each.block_table for each in own if each.slot and each.block_table}
        runs = map_pages(engine.cache, engine.slots.of(space), tables)
        states = ("private", "shared", "idle", "free")
        return {
            "page_tokens": PAGE_TOKENS,
            "n_pages": engine.settings.pages,
            "pages": {state: sum(run.count for run in runs if run.state == state) for state in states},
            "fragmentation": engine.cache.pool.fragmentation,
            "runs": runs,
        }

    return json_reply(await monitored().service.look(describe))


@routes.post("/kv/defrag")
async def defragment() -> Response:
    """Move the used pages together, and give the rest back to the system."""
    service = served().service

    def begin(engine: Engine) -> int:
        engine.defragmenting = True
        return engine.stats.pages_moved

    service.check_health()
    before = await service.look(begin)
    while await service.look(lambda engine: engine.defragmenting):  # one look a step
        service.check_health()
    service.check_health()
    return json_reply({"n_moved": service.engine.stats.pages_moved - before})
