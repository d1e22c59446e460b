"""Lists and fetches the files of a repository on a hub."""

import glob
import shutil
from pathlib import Path
from typing import Any

from llmsrv.formats.hub.access import HubAccess
from llmsrv.system.errors import StartupError

_LISTING_TIMEOUT_SECONDS = 15


class RemoteRepository:
    def __init__(self, repo: str, access: HubAccess) -> None:
        """Asks the hub what the repository holds."""
        from huggingface_hub import HfApi
        from huggingface_hub.errors import OfflineModeIsEnabled

        if access.offline:
            raise OfflineModeIsEnabled
        access.check_endpoint()
        api = HfApi(endpoint=access.endpoint, token=access.token)
        info = api.model_info(repo, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS)
        self.name = repo
        self.commit = info.sha
        self.sizes = {entry.rfilename: entry.size or 0 for entry in info.siblings or ()}
        self._access = access
        self._options: dict[str, Any] = {
            "endpoint": access.endpoint,
            "token": access.token,
            "cache_dir": access.caches[0],
        }

    def download(self, names: list[str]) -> Path:
        """Fetches those of the files that are not cached, records the listing, and gives the snapshot."""
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(name) for name in names]
        return Path(snapshot_download(self.name, allow_patterns=patterns, **self._options))

    def check_disk_space(self, names: list[str]) -> None:
        cache = self._access.caches[0]
        cache.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(cache).free
        if sum(self.sizes[name] for name in names) <= free:
            return
        if (needed := sum(self.sizes[name] for name in names if not self._is_cached(name))) > free:
            raise StartupError(
                f"it needs {needed / 1e9:,.2f} GB, but {cache} has {free / 1e9:,.2f} GB free; "
                f"make room, or set {self._access.cache_variable} to a folder on another disk"
            )

    def _is_cached(self, name: str) -> bool:
        """Tells whether the cache has a file's content, under this commit or any other."""
        from huggingface_hub import hf_hub_download

        return bool(hf_hub_download(self.name, name, revision=self.commit, dry_run=True, **self._options).is_cached)
