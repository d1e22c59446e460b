"""Reads GGUF versions 2 and 3.

This is written by hand because the gguf package's own reader takes many seconds over a large vocabulary. It also bounds
every count in a file, so that a damaged one is refused at once and with its cause.
"""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, map_file, quote
from llmsrv.formats.shards import shard_names
from llmsrv.formats.tensors import map_weight
from llmsrv.graph import Origin, Weight

_Type = gguf.GGUFValueType
_NUMBER_CODES: dict[int, str] = {
    _Type.UINT8: "B", _Type.INT8: "b", _Type.UINT16: "H", _Type.INT16: "h", _Type.UINT32: "I", _Type.INT32: "i",
    _Type.UINT64: "Q", _Type.INT64: "q", _Type.FLOAT32: "f", _Type.FLOAT64: "d", _Type.BOOL: "?",
}  # fmt: skip

# Each is several times what any real model needs, so that a damaged count is refused at once.
_MAX_ENTRIES = 1 << 16
_MAX_ARRAY_ITEMS = 1 << 22  # of all arrays together
_MAX_HEADER_BYTES = 256 << 20
_MAX_DIMENSIONS = 4

_TensorEntry = tuple[int, str, gguf.GGMLQuantizationType, tuple[int, ...]]  # offset, name, type and shape


class UnknownTypeError(BadFileError):
    """A tensor's type is not one of GGML's."""


class _CutShortError(BadFileError):
    """A file ends within its header."""


class GgufFile(NamedTuple):
    metadata: Fields  # its path is that of the first shard
    tensors: dict[str, Weight]


def read_gguf(path: Path) -> GgufFile:
    """Reads a whole model, given its file or any of its shards."""
    given = _read_one(path)
    count = given.metadata.get("split.count", int, 1)
    if count <= 1:
        return given
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count:
        hint = f"name them all like NAME-00001-of-{count:05}.gguf"
        raise BadFileError(path, f"this is one of {count} shards, but its name does not lead to the others", hint)
    shards, tensors = [], dict[str, Weight]()
    for number, shard_path in enumerate(paths):
        if not shard_path.exists():
            raise BadFileError(shard_path, f"shard {number + 1} of {count} is missing", "download it into this folder")
        shard = given if shard_path == path else _read_one(shard_path)
        place = shard.metadata.optional("split.no", int), shard.metadata.optional("split.count", int)
        if place != (number, count) or tensors.keys() & shard.tensors.keys():
            raise BadFileError(shard_path, f"this is not shard {number + 1} of the same {count}-part model")
        shards.append(shard)
        tensors |= shard.tensors
    return GgufFile(shards[0].metadata, tensors)


def has_whole_header(path: Path) -> bool:
    """Tells whether the start of a file reaches to the end of its table of tensors."""
    with map_file(path) as mapping:
        try:
            _Header(path, mapping).read()
        except _CutShortError:
            return False
    return True


def _read_one(path: Path) -> GgufFile:
    mapping = map_file(path)
    header = _Header(path, mapping)
    metadata, entries = header.read()

    alignment = metadata.count("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if alignment.bit_count() != 1:
        raise metadata.wrong("general.alignment", "a power of two")
    data_start = end = _round_up(header.position, alignment)
    tensors: dict[str, Weight] = {}
    for offset, name, kind, shape in sorted(entries):
        # Tensors lie end to end, so a gap or an overlap means that a type, a shape or an offset is wrong.
        if data_start + offset != end or name in tensors:
            raise BadFileError(path, f"the file is damaged: tensor {quote(name)} is out of place or listed twice")
        tensors[name] = map_weight(name, kind, shape, Origin(path, mapping, end))
        end += _round_up(tensors[name].data.nbytes, alignment)
    mapping.madvise(mmap.MADV_DONTNEED, 0, header.position)
    return GgufFile(metadata, tensors)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


class _Header:
    """A cursor over the part of a file that comes before the tensor data."""

    def __init__(self, path: Path, mapping: mmap.mmap) -> None:
        self._path = path
        self._mapping = mapping
        self._limit = min(len(mapping), _MAX_HEADER_BYTES)
        self._items_left = _MAX_ARRAY_ITEMS
        self.position = 0

    def read(self) -> tuple[Fields, list[_TensorEntry]]:
        self.check_version()
        tensor_count, key_count = self.count(_MAX_ENTRIES, "tensors"), self.count(_MAX_ENTRIES, "metadata keys")
        metadata = Fields(self._path, {self.string(): self.value(self.number("I")) for _ in range(key_count)})
        return metadata, [self.tensor_entry() for _ in range(tensor_count)]

    def check_version(self) -> None:
        magic = self._mapping[:4]
        if not b"GGUF".startswith(magic):
            hint = "give a .gguf file or a folder of safetensors"
            raise BadFileError(self._path, f"this is not a GGUF file (it begins with {self._mapping[:16]!r})", hint)
        self._take(4)
        version = self.number("I")
        if version and not version & 0xFFFF:
            raise BadFileError(self._path, "this GGUF file is big-endian", "use a little-endian build of the model")
        if version not in (2, 3):
            raise BadFileError(self._path, f"GGUF version {version} is not supported", "use a file of version 2 or 3")

    def number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def count(self, most: int, what: str) -> int:
        count: int = self.number("Q")
        if count > most:
            raise self._damaged(f"it claims {count:,} {what}")
        return count

    def string(self) -> str:
        return self._strings(1)[0]

    def value(self, kind: int) -> Any:
        if kind != _Type.ARRAY:
            return self._values(kind, 1)[0]
        item_kind, count = self.number("I"), self.count(self._items_left, "items in an array")
        self._items_left -= count
        return self._values(item_kind, count)

    def tensor_entry(self) -> _TensorEntry:
        name, dimensions = self.string(), self.number("I")
        if dimensions > _MAX_DIMENSIONS:
            raise self._damaged(f"tensor {quote(name)} claims {dimensions:,} dimensions")
        shape, kind, offset = self._numbers("Q", dimensions)[::-1], self.number("I"), self.number("Q")
        if kind not in gguf.GGML_QUANT_SIZES:
            cause = f"tensor {quote(name)} has the unknown type {kind}"
            raise UnknownTypeError(self._path, cause, "use another quantization, such as Q4_K_M or Q8_0")
        return offset, name, gguf.GGMLQuantizationType(kind), shape

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _Type.STRING:
            return self._strings(count)
        if kind == _Type.ARRAY:
            raise self._damaged("its metadata has nested arrays")
        if kind not in _NUMBER_CODES:
            raise self._damaged(f"its metadata has a value of the unknown type {kind}")
        return list(self._numbers(_NUMBER_CODES[kind], count))

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        return layout.unpack_from(self._mapping, self._take(layout.size))

    def _strings(self, count: int) -> list[str]:
        # This loop runs 400,000 times for Llama 3, so it works on locals and calls no helper.
        mapping, limit, end, read_length = self._mapping, self._limit, self.position, struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = end + 8
            if start > limit or (end := start + read_length(mapping, end)[0]) > limit:
                raise self._overrun(max(start, end))
            strings.append(mapping[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def _take(self, size: int) -> int:
        start, self.position = self.position, self.position + size
        if self.position > self._limit:
            raise self._overrun(self.position)
        return start

    def _overrun(self, end: int) -> BadFileError:
        if end > _MAX_HEADER_BYTES:
            return self._damaged(f"it claims {end:,} bytes of metadata")
        return _CutShortError(self._path, f"the file is cut short: its {self._limit:,} bytes end within the metadata")

    def _damaged(self, cause: str) -> BadFileError:
        return BadFileError(self._path, f"the file is damaged: {cause}")
