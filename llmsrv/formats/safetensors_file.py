"""Reads the safetensors files of a model folder.

This is written by hand because a `Weight` is raw bytes at a known offset of a mapped file. The safetensors package's
NumPy loader gives copies, and NumPy has no type for BF16.
"""

from pathlib import Path
from typing import Annotated

import gguf
import msgspec

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, map_file, quote
from llmsrv.formats.shards import shard_names
from llmsrv.formats.tensors import map_weight
from llmsrv.graph import FLOAT_TYPES, Origin, Weight

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
USE_UNQUANTIZED = "use a GGUF build of this model, or its unquantized safetensors"

# Whole numbers are for masks, positions and gpt-oss's MXFP4. No other matrix may have them.
_TYPES = {name: name for name in (*FLOAT_TYPES, "I64")} | {"U8": "I8", "BOOL": "I8"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[_Size, _Size]


def read_safetensors(folder: Path, chosen: str | None = None) -> dict[str, Weight]:
    """Maps all tensors of the model in a folder. `chosen` names one of its files, if there are several models."""
    names = _file_names(folder, chosen)
    tensors: dict[str, Weight] = {}
    for number, name in enumerate(names, 1):
        path = folder / name
        if len(names) > 1 and not path.exists():
            raise BadFileError(path, f"shard {number} of {len(names)} is missing", "download it into this folder")
        shard = _read_one(path)
        if repeated := tensors.keys() & shard.keys():
            raise BadFileError(path, f"tensor {quote(min(repeated))} is also in another shard")
        tensors |= shard
    return tensors


def has_whole_header(path: Path) -> bool:
    """Tells whether the start of a file is enough to read its header, or to refuse it."""
    with map_file(path) as mapping:
        data_start = 8 + int.from_bytes(mapping[:8], "little")
        return data_start <= len(mapping) or data_start > _MAX_HEADER_BYTES


def _file_names(folder: Path, chosen: str | None) -> list[str]:
    if (folder / INDEX_FILE).exists():
        index = Fields.from_json(folder / INDEX_FILE)
        names = sorted(set(index.get("weight_map", dict[str, str]).values()))
        if not names or not all(name.isprintable() and Path(name).name == name for name in names):
            raise index.wrong("weight_map", "a map from tensors to files in this folder")
        if chosen is None or chosen in names:
            return names
    if chosen is not None:
        return shard_names(chosen)
    present = sorted(path.name for path in folder.glob("*.safetensors"))
    if SINGLE_FILE in present:
        return [SINGLE_FILE]
    if not present:
        raise BadFileError(folder, "there is no .safetensors file here", "use a safetensors or GGUF build of the model")
    names = shard_names(present[0])
    if not set(present) <= set(names):
        raise BadFileError(folder, f"there are several models here ({quote(present)})", "give the path of one")
    return names


def _read_one(path: Path) -> dict[str, Weight]:
    mapping = map_file(path)
    data_start = 8 + int.from_bytes(mapping[:8], "little")
    if data_start > _MAX_HEADER_BYTES:
        raise BadFileError(path, f"this is not a safetensors file (it begins with {mapping[:16]!r})")
    if data_start > len(mapping):
        raise BadFileError(path, f"the file is cut short: its {len(mapping):,} bytes end within the header")
    try:
        header = msgspec.json.decode(mapping[8:data_start], type=dict[str, msgspec.Raw])
        entries = {key: msgspec.json.decode(raw, type=_Entry) for key, raw in header.items() if key != "__metadata__"}
    except (ValueError, RecursionError) as error:
        raise BadFileError(path, f"the file is damaged: its header cannot be read ({error})") from error

    tensors, position = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _TYPES:
            cause = f"tensor {quote(name)} has type {quote(entry.dtype)}, but only {', '.join(FLOAT_TYPES)} can be read"
            raise BadFileError(path, cause, USE_UNQUANTIZED)
        origin = Origin(path, mapping, data_start + position)
        tensors[name] = map_weight(name, gguf.GGMLQuantizationType[_TYPES[entry.dtype]], entry.shape, origin)
        start, position = position, position + tensors[name].data.nbytes
        if entry.data_offsets != (start, position):
            raise BadFileError(path, f"the file is damaged: tensor {quote(name)} is out of place")
    return tensors
