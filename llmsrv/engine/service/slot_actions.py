"""Saves, restores and erases slots. Files are read and written off both the event loop and the engine thread."""

import asyncio
import logging
import threading
from collections.abc import Iterator
from functools import partial
from itertools import chain, count
from typing import NamedTuple, TypeVar

from llmsrv.engine.prompt import Prompt
from llmsrv.engine.request import Request
from llmsrv.engine.service.engine_service import EngineService
from llmsrv.engine.service.lanes import Lane
from llmsrv.engine.step_loop import Engine
from llmsrv.graph import Bytes
from llmsrv.kv.erasing import check_erasable
from llmsrv.kv.side_records import Part
from llmsrv.kv.slots import Contents, Slot, are_tokens
from llmsrv.kv.store.file_format import BLOCK_TOKENS
from llmsrv.kv.store.slot_folder import Listing, SlotFolder, check_name
from llmsrv.kv.stored_kv import SideRecord
from llmsrv.kv.tenants import Root, Tenant
from llmsrv.system.errors import ConflictError
from llmsrv.system.heap import release_freed_memory

log = logging.getLogger(__name__)

_FILE_THREADS = 4  # each holds a block or two in memory

T = TypeVar("T")


class Restored(NamedTuple):
    tokens: int
    size: int  # in bytes
    computed: int  # of the tokens
    conversation: str | None


def _unless(given_up: threading.Event, parts: Iterator[T]) -> Iterator[T]:
    """Ends a save whose client has hung up, before its file takes the place of an older one."""
    for part in chain(parts, [None]):
        if given_up.is_set():
            raise ConflictError("the save was given up")
        if part is not None:
            yield part


class SlotActions:
    """Runs slot actions, each of which holds a place in the queue for as long as it lasts.

    Blocks of many sizes, made on one thread and freed on another, leave holes in the heap, so actions then trim it.
    """

    def __init__(self, service: EngineService, folder: SlotFolder) -> None:
        self._folder = folder
        self._service = service
        self._files = Lane("slot-files", _FILE_THREADS)
        self._names = Lane("slot-names", 1)  # so that a listing does not wait for saves

    async def save(self, number: int, name: str, tenant: Tenant, conversation: str | None = None) -> tuple[int, int]:
        """Saves a slot, which must hold `conversation` if one is given, and returns its tokens and bytes."""

        def look(slot: Slot) -> tuple[Contents, int, list[Part]]:
            if conversation is not None and slot.contents.id != conversation:
                raise ConflictError(
                    f"slot {number} does not hold that conversation, so nothing was saved; "
                    "send its prompt again with `id_slot`, and save the `id_conversation` of that reply"
                )
            if not are_tokens(slot.contents.keys) and not slot.contents.media:
                raise ConflictError(
                    f"slot {number} has had to let go of its images, so nothing was saved; "
                    "send its prompt again with `id_slot`, and then save"
                )
            return slot.contents, *self._service.engine.transfers.plan_export(slot.contents)

        def write() -> int:
            blocks, records = self._blocks(contents, length), self._records(contents, length, parts)
            parts_kept = _unless(given_up, blocks), _unless(given_up, records)
            (_, salt, adapters), media = contents.root, contents.media
            size = self._folder.save(
                name, contents.tokens(), *parts_kept, tenant=tenant, salt=salt, media=media, adapters=adapters
            )
            release_freed_memory()
            return size

        check_name(name)
        with self._service.place(tenant):
            contents, length, parts = await self._service.call_on_slot(number, tenant, look)
            given_up = threading.Event()
            size = await self._files.run(tenant.name, write, on_cancel=given_up.set)
        log.info("slot %d: saved %d tokens to %r", number, len(contents.keys), name)
        return len(contents.keys), size

    async def restore(self, number: int, name: str, tenant: Tenant, salt: bytes = b"") -> Restored:
        """Restores under the adapters that the conversation was saved with, and its salt unless another is given."""
        engine = self._service.engine
        engine.check_slot(number)
        load = partial(self._folder.load, name, engine.settings.context_length, len(engine.vocabulary.pieces), tenant)
        with self._service.place(tenant):
            saved = await self._files.run(tenant.name, load)
            if not saved.tokens:
                await self._erase(number, tenant)
                return Restored(0, saved.size, 0, None)
            prompt = Prompt(saved.tokens, Root(tenant.space, salt or saved.salt, saved.adapters), saved.media)
            request = Request(prompt, max_tokens=0, slot=number)
            reply = self._service.submit_stored(request, tenant, saved.kv)
            try:
                (finished,) = await reply.finished()
            finally:
                reply.close()
            await self._files.run(tenant.name, release_freed_memory)
        log.info("slot %d: restored %d tokens from %r", number, len(saved.tokens), name)
        computed = len(saved.tokens) - finished.cached_tokens
        return Restored(len(saved.tokens), saved.size, computed, finished.conversation)

    async def erase(self, number: int, tenant: Tenant, conversation: str | None = None) -> int:
        """Erases a slot, which must hold `conversation` if one is given, and returns its tokens."""
        with self._service.place(tenant):
            return await self._erase(number, tenant, conversation)

    async def listing(self, tenant: Tenant) -> list[Listing]:
        return await self._names.run(tenant.name, partial(self._folder.listing, tenant))

    async def delete(self, name: str, tenant: Tenant) -> None:
        await self._names.run(tenant.name, partial(self._folder.delete, name, tenant))

    def close(self) -> None:
        """Waits for the files that are being read or written, and ends the threads."""
        self._files.close()
        self._names.close()
        self._folder.close()

    async def _erase(self, number: int, tenant: Tenant, conversation: str | None = None) -> int:
        def erase(slot: Slot) -> int:
            check_erasable(slot, conversation)
            return engine.erase(slot)

        engine = self._service.engine
        erased = await self._service.call_on_slot(number, tenant, erase)
        if engine.disk:
            await asyncio.wrap_future(engine.disk.forgotten(tenant.space))
        log.info("slot %d: erased %d tokens", number, erased)
        return erased

    def _records(self, contents: Contents, length: int, parts: list[Part]) -> Iterator[SideRecord]:
        def export(part: Part, engine: Engine) -> SideRecord | None:
            return engine.transfers.export_record(contents, length, part)

        return filter(None, (self._service.call(partial(export, part)).result() for part in parts))

    def _blocks(self, contents: Contents, length: int) -> Iterator[Bytes]:
        """Exports the KV block by block. Whatever the cache has lost is left out, and a restore computes it."""

        def export(index: int, engine: Engine) -> Bytes | None:
            return engine.transfers.export_block(contents, length, index)

        for index in count():
            block = self._service.call(partial(export, index)).result()
            if block is not None:
                yield block
            if block is None or len(block) < BLOCK_TOKENS:
                return
