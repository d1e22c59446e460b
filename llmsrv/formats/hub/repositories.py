"""Downloads a model from a hub into the cache, or finds it there without the network."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from llmsrv.formats.hub.access import HubAccess
from llmsrv.formats.hub.cache import CachedRepository, path_to_load
from llmsrv.formats.hub.dry_run import DryRun, check_before_download
from llmsrv.formats.hub.failures import detail, explain
from llmsrv.formats.hub.file_choice import Wanted, choose_files, is_gguf
from llmsrv.formats.hub.progress import OnProgress
from llmsrv.formats.hub.remote import RemoteRepository
from llmsrv.system.errors import StartupError
from llmsrv.system.units import size_text

log = logging.getLogger(__name__)

_REPO_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


def is_repository(name: str) -> bool:
    """Tells whether a name reads as owner/repo, and not as a path."""
    return bool(_REPO_NAME.fullmatch(name)) and not is_gguf(name)


def is_well_named(repo: str) -> bool:
    """Tells whether this is `owner/repo[:quant]`."""
    name = repo.partition(":")[0]
    return bool(_REPO_NAME.fullmatch(name)) and "--" not in name and ".." not in name and repo.isprintable()


def wanted_of(repo: str, file: str | None) -> Wanted:
    name, _, quant = repo.partition(":")
    if not is_well_named(repo):
        raise StartupError(
            f"{repo!r} is not a repository name; write it as owner/repo or owner/repo:quant, or give a path with -m"
        )
    return Wanted(name, "" if quant.lower() == "latest" else quant, file)


def download(
    repo: str,
    file: str | None = None,
    *,
    token: str | None = None,
    offline: bool = False,
    dry_run: DryRun | None = None,
    on_progress: OnProgress | None = None,
) -> Path:
    """Gives the first GGUF shard or the safetensors folder of `owner/repo[:quant]`. `file` overrides the quant.

    Weights that are not cached are fetched only if `dry_run` accepts a copy of the model without them. A download that
    was interrupted goes on from where it stopped.
    """
    wanted = wanted_of(repo, file)
    name = wanted.repo
    access = HubAccess.from_environment(token, offline=offline)
    cached = CachedRepository(name, access.caches)
    try:
        return cached.find(wanted) or _fetch(wanted, access, cached, dry_run, on_progress)
    except StartupError:
        raise
    except Exception as error:  # the client lets through errors of its HTTP, Xet and file layers alike
        raise StartupError(f"cannot download {name}: {explain(error, name, access, cached.gguf_files())}") from error


def _fetch(
    wanted: Wanted,
    access: HubAccess,
    cached: CachedRepository,
    dry_run: DryRun | None,
    on_progress: OnProgress | None,
) -> Path:
    try:
        remote = RemoteRepository(wanted.repo, access)
    except Exception as error:
        if not (found := cached.find_best(wanted)):
            raise
        if not access.offline:
            log.warning("using the cached %s, since the hub did not list %s (%s)", found, wanted.repo, detail(error))
        return found
    names = choose_files(wanted, remote.sizes)
    if found := cached.find_chosen(wanted, names):
        if found.is_relative_to(access.caches[0]) and remote.commit in found.parts:
            with suppress(Exception):  # this only records the listing, so that the next start needs no network
                remote.download(names)
        return found
    check_before_download(remote, wanted, names, dry_run)
    size = size_text(sum(remote.sizes[name] for name in names))
    log.info("downloading %s of %s (%s) to %s", names[0], wanted.repo, size, access.caches[0])
    snapshot = remote.download(names, on_progress)
    if not all((snapshot / name).is_file() for name in names):
        raise StartupError(f"cannot download {wanted.repo}: some of its files did not arrive; try again")
    return path_to_load(snapshot, wanted, names)
