"""Downloads a model from the Hugging Face Hub into its usual cache, or finds it there without the network."""

import errno
import glob
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from llmsrv.formats.hub.file_choice import DEFAULT_QUANT, choose_files, is_gguf
from llmsrv.system.errors import StartupError

_REPO_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_LISTING_TIMEOUT_SECONDS = 15


def is_repository(name: str) -> bool:
    """Tells whether a name reads as owner/repo, and not as a path."""
    return bool(_REPO_NAME.fullmatch(name)) and not is_gguf(name)


def download(repo: str, file: str | None = None) -> Path:
    """Gives the first GGUF shard or the safetensors folder of `owner/repo[:quant]`. `file` overrides the quant."""
    name, _, quant = repo.partition(":")
    if not _REPO_NAME.fullmatch(name) or "--" in name or ".." in name or not repo.isprintable():
        raise StartupError(
            f"{repo!r} is not a repository name; write it as owner/repo or owner/repo:quant, or give a path with -m"
        )
    if quant.lower() == "latest":
        quant = ""
    try:
        return _find_cached(name, quant, file) or _fetch(name, quant, file)
    except StartupError:
        raise
    except Exception as error:  # the client lets through errors of its HTTP, Xet and file layers alike
        raise StartupError(f"cannot download {name}: {_explain(name, error)}") from error


def _find_cached(repo: str, quant: str, file: str | None) -> Path | None:
    # A choice among the cached files alone is sound only if it names a GGUF file: the best may not be here, and
    # safetensors may lack settings that the repository has, such as generation_config.json.
    if not file or is_gguf(file):
        for snapshot in _snapshots(repo):
            if found := _complete(snapshot, repo, _files_in(snapshot), quant or DEFAULT_QUANT, file):
                return found
    for snapshot in _snapshots(repo):
        if found := _complete(snapshot, repo, _cached_listing(repo, snapshot.name), quant, file):
            return found
    return None


def _fetch(repo: str, quant: str, file: str | None) -> Path:
    from huggingface_hub import HfApi, snapshot_download

    try:
        info = HfApi().model_info(repo, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS)
    except Exception:
        # Another program may have cached the safetensors without recording what else the repository holds.
        for snapshot in _snapshots(repo):
            if found := _complete(snapshot, repo, [n for n in _files_in(snapshot) if not is_gguf(n)], quant, file):
                return found
        raise
    sizes = {entry.rfilename: entry.size or 0 for entry in info.siblings or ()}
    names = choose_files(repo, sizes, quant, file)
    cached = {name for snapshot in _snapshots(repo) for name in names if (snapshot / name).exists()}
    _check_disk_space(repo, sum(sizes[name] for name in names if name not in cached))
    snapshot = Path(snapshot_download(repo, allow_patterns=[glob.escape(name) for name in names]))
    if found := _complete(snapshot, repo, sizes, quant, file):
        return found
    raise StartupError(f"cannot download {repo}: some of its files did not arrive; try again")


def _complete(snapshot: Path, repo: str, listing: Collection[str], quant: str, file: str | None) -> Path | None:
    """Gives the path to load, if the snapshot holds every file that the request picks from the listing."""
    try:
        names = choose_files(repo, listing, quant, file)
    except StartupError:
        return None
    if not all((snapshot / name).is_file() for name in names):
        return None
    return snapshot / names[0] if file or is_gguf(names[0]) else snapshot


def _cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser()


def _snapshots(repo: str) -> list[Path]:
    """Lists the cached commits of the main branch: the last one seen, then the older ones, newest first."""
    folder = _cache_folder() / f"models--{repo.replace('/', '--')}"
    refs = {
        ref.relative_to(folder).as_posix(): ref.read_text().strip() for ref in folder.glob("refs/**/*") if ref.is_file()
    }
    main = refs.get("refs/main")
    found = [path for path in folder.glob("snapshots/*") if path.name == main or path.name not in refs.values()]
    return sorted(found, key=lambda path: (path.name == main, path.stat().st_mtime), reverse=True)


def _files_in(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def _cached_listing(repo: str, commit: str) -> list[str]:
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return [entry.path for entry in get_cached_repo_tree(repo, revision=commit)]
    except CachedRepoTreeNotFoundError:
        return []


def _check_disk_space(repo: str, needed: int) -> None:
    cache = _cache_folder()
    cache.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(cache).free):
        raise StartupError(
            f"cannot download {repo}: it needs {needed / 1e9:,.2f} GB, but {cache} has {free / 1e9:,.2f} GB free; "
            "make room, or set HF_HUB_CACHE to a folder on another disk"
        )


def _explain(repo: str, error: Exception) -> str:
    from huggingface_hub import constants, errors

    detail = " ".join(str(error).split())[:200] or type(error).__name__
    held = sorted({name for snapshot in _snapshots(repo) for name in _files_in(snapshot) if is_gguf(name)})
    instead = f", or name a cached file with --hf-file ({', '.join(held)})" if held else ""
    match error:
        case errors.GatedRepoError():
            return f"it is gated; accept its terms at {constants.ENDPOINT}/{repo}, then set HF_TOKEN"
        case errors.RepositoryNotFoundError():
            return "there is no such repository, or it is private; check the name, or set HF_TOKEN"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return f"the hub refused access (HTTP {error.response.status_code}); check the name and HF_TOKEN"
        case errors.HfHubHTTPError():
            return f"the hub answered HTTP {error.response.status_code}; try again later{instead}"
        case errors.OfflineModeIsEnabled():
            return (
                f"what was asked for is not in the cache, and --offline or HF_HUB_OFFLINE is set; unset that{instead}"
            )
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"the disk that holds {_cache_folder()} is full; make room, or set HF_HUB_CACHE to another folder"
        case OSError(filename=str()):
            return f"{error.filename} cannot be written ({error.strerror}); set HF_HUB_CACHE to a writable folder"
    return f"the transfer from {constants.ENDPOINT} failed ({detail}); check the network and try again{instead}"
