"""Save, restore and erase. Files are read and written off both the event loop and the engine thread."""

import asyncio
import logging
from collections.abc import Iterator
from functools import partial
from itertools import count

import anyio.to_thread

from llmsrv.engine.core import Engine
from llmsrv.engine.request import Request
from llmsrv.engine.service import EngineService
from llmsrv.graph import Bytes
from llmsrv.graph.host import release_freed_memory
from llmsrv.kv.extras import Part
from llmsrv.kv.folder import SlotFolder, check_name
from llmsrv.kv.kvfile import BLOCK_TOKENS
from llmsrv.kv.stored import Extra

log = logging.getLogger(__name__)

# Each action holds a block or two in memory, and must leave threads for tokenizing.
_FILE_THREADS = 4


class SlotActions:
    def __init__(self, service: EngineService, folder: SlotFolder) -> None:
        self.folder = folder
        self._service = service
        self._threads = anyio.CapacityLimiter(_FILE_THREADS)

    async def save(self, number: int, name: str) -> tuple[int, int]:
        """The tokens and the bytes saved."""
        check_name(name)
        plan = self._service.engine.transfers.plan_export
        asked = self._service.call_on_slot(number, lambda slot: (slot.tokens, *plan(slot.tokens)))
        tokens, length, parts = await asyncio.wrap_future(asked)
        contents = self._blocks(tokens[:length]), self._extras(tokens[:length], parts)
        size = await anyio.to_thread.run_sync(self.folder.save, name, tokens, *contents, limiter=self._threads)
        await self._tidy()
        log.info("slot %d: saved %d tokens to %r", number, len(tokens), name)
        return len(tokens), size

    async def restore(self, number: int, name: str) -> tuple[int, int, int]:
        """The tokens restored, the bytes read, and how many of the tokens had to be computed."""
        engine = self._service.engine
        engine.check_slot(number)
        load = partial(self.folder.load, name, engine.settings.window, len(engine.vocabulary.pieces))
        saved = await anyio.to_thread.run_sync(load, limiter=self._threads)
        if not saved.tokens:
            await self.erase(number)
            return 0, saved.size, 0
        reply = self._service.submit([Request(saved.tokens, max_tokens=0, slot=number)], saved.kv)
        try:
            (finished,) = await reply.finished()
        finally:
            reply.close()
        await self._tidy()
        log.info("slot %d: restored %d tokens from %r", number, len(saved.tokens), name)
        return len(saved.tokens), saved.size, len(saved.tokens) - finished.cached_tokens

    async def erase(self, number: int) -> int:
        engine = self._service.engine
        erased = await asyncio.wrap_future(self._service.call_on_slot(number, engine.erase))
        await self._service.flush_disk()
        log.info("slot %d: erased %d tokens", number, erased)
        return erased

    async def _tidy(self) -> None:
        """Blocks of many sizes, made on one thread and freed on another, would leave ever more holes in the heap."""
        await anyio.to_thread.run_sync(release_freed_memory, limiter=self._threads)

    def _extras(self, tokens: list[int], parts: list[Part]) -> Iterator[Extra]:
        def export(part: Part, engine: Engine) -> Extra | None:
            return engine.transfers.export_extra(tokens, part)

        return filter(None, (self._service.call(partial(export, part)).result() for part in parts))

    def _blocks(self, tokens: list[int]) -> Iterator[Bytes]:
        """Whatever the cache has lost is left out, and a restore computes it."""

        def export(index: int, engine: Engine) -> Bytes | None:
            return engine.transfers.export_block(tokens, index)

        for index in count():
            block = self._service.call(partial(export, index)).result()
            if block is not None:
                yield block
            if block is None or len(block) < BLOCK_TOKENS:
                return
