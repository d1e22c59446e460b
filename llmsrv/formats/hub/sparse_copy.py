"""Makes a local copy of a remote model that has its headers and settings, and holes where its weights would be.

The loader maps weights without reading them, so it takes such a copy for the model itself.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np

from llmsrv.formats import gguf_file, safetensors_file
from llmsrv.formats.hub.file_choice import is_gguf, weight_files
from llmsrv.formats.hub.remote import RemoteRepository
from llmsrv.graph import FLOAT_TYPES

_FIRST_RANGE_BYTES = 128 << 10
_MOST_HEADER_BYTES = 256 << 20  # of all shards together
_PARALLEL_FETCHES = 8
_MOST_FILLED = 1024  # values of a vector; longer ones are norms and biases, which may stay zero


def make_sparse_copy(remote: RemoteRepository, names: list[str], folder: Path) -> None:
    """Copies these files into a folder. Raises StartupError if the model's own files are at fault."""
    shards = weight_files(names)
    # The first shard has the vocabulary, so it gets half of the limit, and the others share the rest.
    limits = dict.fromkeys(shards, _MOST_HEADER_BYTES // 2 // len(shards)) | {shards[0]: _MOST_HEADER_BYTES // 2}

    def copy(name: str) -> None:
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{name!r} lies outside the repository")
        path.parent.mkdir(parents=True, exist_ok=True)
        if name in limits:
            _copy_header(remote, name, path, limits[name])
        else:
            path.symlink_to(remote.download_one(name))

    with ThreadPoolExecutor(_PARALLEL_FETCHES) as pool:
        list(pool.map(copy, names))
    if is_gguf(names[0]):
        _fill_vectors(folder / names[0])
    else:
        _fill_integers(folder / shards[0])


def _copy_header(remote: RemoteRepository, name: str, path: Path, limit: int) -> None:
    """Fetches twice as much each time, since GGUF does not say how long its header is."""
    has_whole_header = gguf_file.has_whole_header if is_gguf(name) else safetensors_file.has_whole_header
    size, held = remote.sizes[name], 0
    if not size:
        raise ValueError(f"the hub gives no size for {name!r}")
    while not held or (held < size and not has_whole_header(path)):
        if held >= limit:
            raise ValueError(f"the header of {name!r} has over {limit:,} bytes")
        stop = min(size, limit, max(_FIRST_RANGE_BYTES, 2 * held))
        with path.open("ab") as file:
            file.write(remote.read_range(name, held, stop))
        held = stop
    os.truncate(path, size)


def _fill_vectors(path: Path) -> None:
    """Puts ones in the vectors, since the loader computes with a few of them, and divides by rope's factors."""
    for weight in gguf_file.read_gguf(path).tensors.values():
        if weight.origin and len(weight.shape) == 1 and weight.type in FLOAT_TYPES and weight.columns <= _MOST_FILLED:
            ones = gguf.quantize(np.ones(weight.columns, np.float32), gguf.GGMLQuantizationType[weight.type])
            with weight.origin.path.open("r+b") as file:
                file.seek(weight.origin.offset)
                file.write(ones.tobytes())


def _fill_integers(path: Path) -> None:
    """Puts ones in short vectors of whole numbers, since an n-gram hash divides by some of them."""
    for weight in safetensors_file.read_safetensors(path.parent, path.name).values():
        if weight.origin and len(weight.shape) == 1 and weight.type == "I64" and weight.columns <= _MOST_FILLED:
            with weight.origin.path.open("r+b") as file:
                file.seek(weight.origin.offset)
                file.write(np.ones(weight.columns, "<i8").tobytes())
