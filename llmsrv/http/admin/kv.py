"""The KV pool's map, and defragmentation on request."""

from quart import Blueprint, Response

from llmsrv.backend import PAGE_TOKENS
from llmsrv.http.admin.slots import check_monitoring
from llmsrv.http.body import read_model_name
from llmsrv.http.caller import caller
from llmsrv.http.current_model import hold_model, named_entry
from llmsrv.http.responses import json_reply

routes = Blueprint("kv", __name__)


@routes.get("/kv")
async def page_map() -> Response:
    """Show who holds which pages of the KV pool."""
    check_monitoring()
    pages = dict.fromkeys(("private", "shared", "idle", "free"), 0)
    if not _has_pool():
        return json_reply({"page_tokens": PAGE_TOKENS, "n_pages": 0, "pages": pages, "fragmentation": 0.0, "runs": []})
    found = await (await hold_model()).page_map(caller().tenant)
    for run in found.runs:
        pages[run.state] += run.count
    sizes = {"page_tokens": PAGE_TOKENS, "n_pages": sum(pages.values()), "pages": pages}
    return json_reply(sizes | {"fragmentation": found.fragmentation, "runs": found.runs})


@routes.post("/kv/defrag")
async def defragment() -> Response:
    """Move the used pages together, and give the rest back to the system."""
    await read_model_name()
    return json_reply({"n_moved": await (await hold_model()).defragment() if _has_pool() else 0})


def _has_pool() -> bool:
    """Says whether the model is loaded and stays so. Holding one that is leaving would load it again."""
    entry = named_entry()
    return bool(entry.model) and not entry.leaving
