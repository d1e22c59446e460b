"""Finds the projector that was published beside a GGUF model, in the cache or on the hub."""

import logging
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from llmsrv.formats.hub.access import HubAccess
from llmsrv.formats.hub.cache import CachedRepository
from llmsrv.formats.hub.dry_run import DryRun, check_sidecar_before_download
from llmsrv.formats.hub.failures import explain
from llmsrv.formats.hub.file_choice import is_gguf, quant_of
from llmsrv.formats.hub.remote import RemoteRepository
from llmsrv.system.errors import StartupError
from llmsrv.system.units import size_text

log = logging.getLogger(__name__)


def choose_projector(model: str, listing: Collection[str]) -> str | None:
    """Takes, as llama-server does, one in the model's folder or the nearest above it, of the closest count of bits."""
    folders = list(PurePosixPath(model).parents)

    def rank(name: str) -> tuple[int, int, str]:
        return folders.index(PurePosixPath(name).parent), abs(_bits(name) - _bits(model)), name

    found = (name for name in listing if is_gguf(name) and "mmproj" in name and PurePosixPath(name).parent in folders)
    return min((name for name in found if name != model), key=rank, default=None)


def download_projector(repo: str, model: Path, *, token: str | None, offline: bool, dry_run: DryRun) -> Path | None:
    """Gives the projector for a model that `download` gave. The hub is asked only for one that it is known to have."""
    name, access = repo.partition(":")[0], HubAccess.from_environment(token, offline=offline)
    cached = CachedRepository(name, access.caches)
    own_name, listing = cached.origin_of(model)
    files = cached.files()
    best = choose_projector(own_name, listing)
    if held := best if best in files else choose_projector(own_name, files):
        return files[held]
    if best is None:
        return None
    try:
        remote = RemoteRepository(name, access)
        if (best := choose_projector(own_name, remote.sizes)) is None:
            return None
        check_sidecar_before_download(remote, best, dry_run)
        log.info("downloading %s of %s (%s) to %s", best, name, size_text(remote.sizes[best]), access.caches[0])
        return remote.download([best]) / best
    except StartupError:
        raise
    except Exception as error:  # the client lets through errors of its HTTP, Xet and file layers alike
        raise StartupError(f"cannot download {best} of {name}: {explain(error, name, access, [])}") from error


def _bits(name: str) -> int:
    quant = quant_of(name)
    digits = re.search(r"\d+", quant) if quant != name else None
    return int(digits[0]) if digits else 0
