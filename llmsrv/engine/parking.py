"""Hands an engine's prompt cache and slots on to the next engine of the same model."""

from functools import partial, reduce
from operator import or_

from llmsrv.engine.step_loop import Engine
from llmsrv.kv.slots import Contents, packed
from llmsrv.kv.store.ram_tier import ParkedCache


def park(engine: Engine) -> None:
    """Copies what is cached to the RAM tier, most recently used first, until that is full."""
    transfers, index = engine.transfers, engine.cache.index
    if not (parked := transfers.parked):
        return
    engine.slots.drop_media()
    parked.slots, parked.disk_marks = engine.slots, engine.disk.slot_marks() if engine.disk else {}
    now = parked.now()
    for rank, end in enumerate(list(engine.cache.idle_ends())):
        if end not in index:  # an export failed, and the cache was emptied
            return
        root, pages = index.path_to(end)
        contents = Contents(root, packed([key for page in pages for key in index.keys_of(page)]))
        length, parts = transfers.plan_export(contents)
        export = partial(transfers.export_block, contents, length)
        records = filter(None, map(partial(transfers.export_record, contents, length), parts))
        slots = reduce(or_, (page.slots for page in pages))
        if not parked.keep(root, contents.keys[:length], slots, (now, -rank), export, records):
            return


def take_over(engine: Engine, parked: ParkedCache) -> None:
    engine.transfers.parked = parked
    if parked.slots:
        engine.slots.take_over(parked.slots)
    if engine.disk:
        engine.disk.mark_slots(parked.disk_marks)
    parked.slots, parked.disk_marks = None, {}
