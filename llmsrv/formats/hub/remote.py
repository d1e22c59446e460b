"""Lists and fetches the files of a repository on a hub."""

import glob
import re
import shutil
from http import HTTPStatus
from pathlib import Path
from typing import Any

from llmsrv.formats.hub.access import HubAccess
from llmsrv.formats.hub.cache import repository_folder
from llmsrv.formats.hub.file_choice import weight_files
from llmsrv.formats.hub.progress import OnProgress, ShownProgress, reporting_bar
from llmsrv.formats.hub.unfinished import Blob, fetch_blobs, unfinished_in
from llmsrv.formats.shards import shard_names
from llmsrv.system.errors import NoRoomError

_LISTING_TIMEOUT_SECONDS = 15
_RANGE_TIMEOUT_SECONDS = 30
_ETAG = re.compile("[0-9a-f]{32,64}")


class RemoteRepository:
    def __init__(self, repo: str, access: HubAccess) -> None:
        """Asks the hub what the repository holds."""
        from huggingface_hub import HfApi, RepoFile
        from huggingface_hub.errors import OfflineModeIsEnabled

        if access.offline:
            raise OfflineModeIsEnabled
        access.check_endpoint()
        api = HfApi(endpoint=access.endpoint, token=access.token)
        info = api.model_info(repo, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS)
        self.name = repo
        self.commit = info.sha
        files = [(entry.rfilename, entry.size, entry.lfs) for entry in info.siblings or ()]
        if any(size is None for _, size, _ in files):  # some mirrors give sizes only in the tree
            tree = api.list_repo_tree(repo, recursive=True, revision=info.sha)
            files = [(entry.path, entry.size, entry.lfs) for entry in tree if isinstance(entry, RepoFile)]
        self.sizes = {name: size or 0 for name, size, _ in files}
        self._digests = {name: lfs.sha256 for name, _, lfs in files if lfs}
        self._access = access
        self._folder = repository_folder(access.caches[0], repo)
        self._options: dict[str, Any] = {
            "endpoint": access.endpoint,
            "token": access.token,
            "cache_dir": access.caches[0],
        }

    def model_size(self, name: str) -> int:
        """Gives the bytes of a GGUF model, with all its shards."""
        return sum(self.sizes[shard] for shard in shard_names(name))

    def download(self, names: list[str], on_progress: OnProgress | None = None) -> Path:
        """Fetches those of the files that are not cached, records the listing, and gives the snapshot."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        report = on_progress or ShownProgress()
        blobs = list(filter(None, map(self._resumable, weight_files(names))))
        total, resumable = sum(self.sizes[name] for name in names), sum(blob.size for blob in blobs)
        fetch_blobs(blobs, build_hf_headers(token=self._access.token), lambda done: report(done, total))
        # The hub's client links those into the snapshot, and fetches the rest.
        bar = reporting_bar(lambda done: report(min(resumable + done, total), total))
        patterns = [glob.escape(name) for name in names]
        return Path(snapshot_download(self.name, allow_patterns=patterns, tqdm_class=bar, **self._options))

    def download_one(self, name: str) -> Path:
        """Fetches a file, and leaves the cache's main branch at the commit that llama-server would use offline."""
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.name, name, revision=self.commit, **self._options))

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """Reads part of a file, and hangs up after it. HfFileSystem would read all from a hub that ignores ranges."""
        from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hf_hub_url(self.name, name, revision=self.commit, endpoint=self._access.endpoint)
        headers = build_hf_headers(token=self._access.token)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        size = self.sizes[name]
        with get_session().stream("GET", url, headers=headers, timeout=_RANGE_TIMEOUT_SECONDS) as response:
            hf_raise_for_status(response)
            if response.headers.get("Content-Range") == f"bytes {start}-{stop - 1}/{size}":
                first = start
            elif response.status_code == HTTPStatus.OK and response.headers.get("Content-Length") == str(size):
                first = 0
            else:
                raise ValueError(f"the hub sent another part or size of {name!r} than was expected")
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if first + len(data) >= stop:
                    break
        if first + len(data) < stop:
            raise ValueError(f"the hub cut {name!r} short")
        return bytes(data[start - first : stop - first])

    def check_disk_space(self, names: list[str]) -> None:
        cache = self._access.caches[0]
        cache.mkdir(parents=True, exist_ok=True)
        begun = unfinished_in(self._folder)
        free = shutil.disk_usage(cache).free + sum(begun[name].stat().st_size for name in names if name in begun)
        if sum(self.sizes[name] for name in names) <= free:
            return
        if (needed := sum(self.sizes[name] for name in names if not self._is_cached(name))) > free:
            raise NoRoomError(
                f"it needs {needed / 1e9:,.2f} GB, but {cache} has {free / 1e9:,.2f} GB free; "
                f"make room, or set {self._access.cache_variable} to a folder on another disk"
            )

    def _resumable(self, name: str) -> Blob | None:
        """Describes a file's download, unless it is cached, or only the hub's client can fetch it."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        if self.sizes[name] > constants.MAX_HTTP_DOWNLOAD_SIZE or self._is_cached(name):
            return None
        url = hf_hub_url(self.name, name, revision=self.commit, endpoint=self._access.endpoint)
        found = get_hf_file_metadata(url, token=self._access.token, endpoint=self._access.endpoint)
        if not (found.size and found.etag and _ETAG.fullmatch(found.etag)):
            return None
        return Blob(name, url, found.size, self._digests.get(name), self._folder / "blobs" / found.etag)

    def _is_cached(self, name: str) -> bool:
        """Tells whether the cache has a file's content, under this commit or any other."""
        from huggingface_hub import hf_hub_download

        return bool(hf_hub_download(self.name, name, revision=self.commit, dry_run=True, **self._options).is_cached)
