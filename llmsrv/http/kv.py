"""The KV pool's map, and defragmentation on request."""

import asyncio

from quart import Blueprint, Response

from llmsrv.engine.core import Engine
from llmsrv.graph import PAGE_TOKENS
from llmsrv.http.slots import monitored
from llmsrv.http.state import served
from llmsrv.http.wire import Json, json_reply
from llmsrv.kv.census import census

routes = Blueprint("kv", __name__)


@routes.get("/kv")
async def page_map() -> Response:
    """Who holds which pages of the KV pool."""

    def describe(engine: Engine) -> Json:
        leases = {each.slot.number: each.lease for each in engine.scheduler.running if each.slot and each.lease}
        runs = census(engine.cache, engine.slots, leases)
        states = ("private", "shared", "idle", "free")
        return {
            "page_tokens": PAGE_TOKENS,
            "n_pages": engine.settings.pages,
            "pages": {state: sum(run.count for run in runs if run.state == state) for state in states},
            "fragmentation": engine.cache.pool.fragmentation,
            "runs": runs,
        }

    return json_reply(await asyncio.wrap_future(monitored().service.call(describe)))


@routes.post("/kv/defrag")
async def defragment() -> Response:
    """Move the used pages together, and give the rest back to the system."""
    service = served().service

    def begin(engine: Engine) -> int:
        engine.defragmenting = True
        return engine.stats.pages_moved

    before = await asyncio.wrap_future(service.call(begin))
    while await asyncio.wrap_future(service.call(lambda engine: engine.defragmenting)):  # one look a step
        pass
    return json_reply({"n_moved": service.engine.stats.pages_moved - before})
