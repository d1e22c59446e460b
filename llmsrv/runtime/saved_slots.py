"""The folder of slot files, for requests that have no loaded model."""

from functools import partial
from pathlib import Path

from llmsrv.engine.service.lanes import Lane
from llmsrv.graph.fingerprint import Fingerprint
from llmsrv.kv.store.slot_folder import Listing, SlotFiles, check_name
from llmsrv.kv.tenants import Tenant

_NAMES = Lane("slot-names", 1)


class SavedSlots:
    def __init__(self, path: Path, fingerprint: Fingerprint | None = None) -> None:
        self._files = SlotFiles(path, fingerprint.model if fingerprint else None)

    async def listing(self, tenant: Tenant) -> list[Listing]:
        return await _NAMES.run(tenant.name, partial(self._files.listing, tenant))

    async def delete(self, name: str, tenant: Tenant) -> None:
        await _NAMES.run(tenant.name, partial(self._files.delete, name, tenant))

    async def check(self, name: str, tenant: Tenant, *, must_exist: bool) -> None:
        check_name(name)
        if must_exist:
            await _NAMES.run(tenant.name, partial(self._files.check_exists, name, tenant))
