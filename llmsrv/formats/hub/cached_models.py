"""Lists the GGUF models in the download cache, and deletes one."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from llmsrv.formats.hub.cache import CachedRepository
from llmsrv.formats.hub.file_choice import first_shards, quant_of
from llmsrv.formats.shards import shard_names


class CachedModel(NamedTuple):
    repo: str
    file: str  # the first shard's name in the repository

    @property
    def name(self) -> str:
        return f"{self.repo}:{quant_of(self.file)}"


def cached_models(caches: Collection[Path]) -> Iterator[CachedModel]:
    folders = {folder.name for cache in caches for folder in cache.glob("models--*--*")}
    for repo in sorted(name.removeprefix("models--").replace("--", "/", 1) for name in folders):
        for file in first_shards(CachedRepository(repo, caches).gguf_files()):
            yield CachedModel(repo, file)


def delete_cached(model: CachedModel, caches: Collection[Path]) -> None:
    """Deletes a model's shards from every snapshot, and their blobs unless another file links to them."""
    for cache in caches:
        folder = cache / f"models--{model.repo.replace('/', '--')}"
        snapshots = list(folder.glob("snapshots/*"))
        files = [path for each in snapshots for name in shard_names(model.file) if (path := each / name).is_file()]
        blobs = {path.resolve() for path in files}
        for path in files:
            path.unlink()
        linked = {path.resolve() for each in snapshots for path in each.rglob("*")}
        for blob in blobs - linked:
            if blob.parent == (folder / "blobs").resolve():
                blob.unlink(missing_ok=True)
