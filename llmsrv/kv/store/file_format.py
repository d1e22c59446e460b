"""The format of slot files and of the disk tier's entries; docs/internals/file-format.md lays it out."""

import os
import struct
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from llmsrv.backend import PAGE_TOKENS
from llmsrv.graph import Bytes, CacheKind
from llmsrv.graph.fingerprint import Fingerprint
from llmsrv.kv.media import Media
from llmsrv.kv.stored_kv import SideRecord
from llmsrv.media.tile import Pixels
from llmsrv.system.errors import RequestError

MAGIC = b"LLMSRVKV"
# A file has the lowest version that can hold it.
VERSIONS = _PLAIN, _WITH_RECORDS, _SALTED, _WITH_TILES = 1, 2, 3, 4
BLOCK_TOKENS = 256
LLAMA_SERVER_MAGIC = b"qsgg"

_HEADER = struct.Struct("<8sIII Q 16s16s 16s Q")
_RECORD = struct.Struct("<IIIQ")  # kind, position, cells, bytes of a cell
_TILE_KIND = 3
_TILE = struct.Struct("<16sIIIII")  # the tower's digest, height, width, rows, columns, tokens
_SUM = struct.Struct("<Q")
_TOKENS_AT = _HEADER.size + _SUM.size
_LLAMA_SERVER_HEADER = struct.Struct("<4sII iII")
_LLAMA_SERVER_VERSIONS = (1, 2, 3)
NO_PREFIX = bytes(16)


class KvFileError(RequestError):
    """The message continues a sentence that begins with the file's name."""


class Header(NamedTuple):
    magic: bytes
    version: int
    tokens: int
    kv_tokens: int  # the leading tokens whose KV is stored
    cell_bytes: int
    model: bytes
    numerics: bytes
    prefix: bytes  # the key of the entry that this one continues; in a slot file, zeros or the salt's digest
    last_sum: int  # each checksum seeds the next, so this one ties the header to all that follows

    @property
    def salt(self) -> bytes:
        return self.prefix if self.version >= _SALTED and self.magic == MAGIC and self.prefix != NO_PREFIX else b""

    @property
    def blocks(self) -> int:
        return -(-self.kv_tokens // BLOCK_TOKENS)

    def block_offset(self, index: int) -> int:
        return file_bytes(self.tokens, min(index * BLOCK_TOKENS, self.kv_tokens), self.cell_bytes)


class StoredTile(NamedTuple):
    """Describes a tile in a file. `KvFile.pixels` reads the rest."""

    start: int
    sight: bytes  # as in Fingerprint
    height: int
    width: int
    rows: int
    columns: int
    tokens: int
    offset: int  # of its record's data


def file_bytes(tokens: int, kv_tokens: int, cell_bytes: int) -> int:
    return _TOKENS_AT + 4 * tokens + kv_tokens * cell_bytes + _SUM.size * (1 - -kv_tokens // BLOCK_TOKENS)


def record_bytes(record: SideRecord) -> int:
    return _RECORD.size + record.data.nbytes + 2 * _SUM.size


def write(
    file: BinaryIO,
    fingerprint: Fingerprint,
    tokens: Sequence[int],
    blocks: Iterable[Bytes],
    prefix: bytes = NO_PREFIX,
    records: Iterable[SideRecord] = (),
    salt: bytes = b"",
    media: Sequence[Media] = (),
) -> int:
    """Writes a file, and returns its size. Every block but the last has BLOCK_TOKENS rows.

    It waits for each tile's pixels in turn, so that only one tile's are in memory.
    """
    last_sum = kv_tokens = 0

    def append(data: memoryview) -> None:
        nonlocal last_sum
        last_sum = xxhash.xxh3_64_intdigest(data, last_sum)
        file.write(data)
        file.write(_SUM.pack(last_sum))

    file.seek(_TOKENS_AT)
    append(np.array(tokens, "<u4").data)
    for block in blocks:
        append(block.ravel().data)
        kv_tokens += len(block)
    version = _PLAIN
    for kind, position, data in records:
        append(memoryview(_RECORD.pack(kind, position, *data.shape)))
        append(data.data)
        version = _WITH_RECORDS
    if salt:
        version, prefix = _SALTED, salt
    for each in media:
        tile = each.tile
        shape = _TILE.pack(fingerprint.sight, tile.height, tile.width, tile.rows, tile.columns, tile.tokens)
        content = shape + tile.pixels().result().tobytes()
        append(memoryview(_RECORD.pack(_TILE_KIND, each.start, 1, len(content))))
        append(memoryview(content))
        version = _WITH_TILES
    size, sizes = file.tell(), (len(tokens), kv_tokens, fingerprint.cell_bytes)
    header = _HEADER.pack(MAGIC, version, *sizes, fingerprint.model, fingerprint.numerics, prefix, last_sum)
    file.seek(0)
    file.write(header + _SUM.pack(xxhash.xxh3_64_intdigest(header)))
    return size


class KvFile:
    """Owns a descriptor, so that a file which is replaced meanwhile still reads whole. Any thread may read."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.size = os.fstat(descriptor).st_size
        start = os.pread(descriptor, _TOKENS_AT, 0)
        if start.startswith(LLAMA_SERVER_MAGIC):
            self.header, self._tokens_at = _llama_server_header(start, self.size)
        else:
            self.header, self._tokens_at = _own_header(start, self.size), _TOKENS_AT

    def tokens(self) -> list[int]:
        if self.header.magic == MAGIC:
            data = self._checked(self._tokens_at, 4 * self.header.tokens, seeded=False)
        else:
            data = self._read(self._tokens_at, 4 * self.header.tokens)
        tokens: list[int] = data.view("<u4").tolist()
        return tokens

    def block(self, index: int) -> Bytes:
        """Reads and checks one block, as [tokens, cell_bytes]."""
        header = self.header
        rows = min(BLOCK_TOKENS, header.kv_tokens - index * BLOCK_TOKENS)
        data = self._checked(header.block_offset(index), rows * header.cell_bytes, seeded=True)
        return data.reshape(rows, header.cell_bytes)

    def records(self, fingerprint: Fingerprint | None = None) -> Iterator[SideRecord]:
        """Reads and checks the records, also against a fingerprint's sizes if one is given."""
        for offset, kind, position, cells, size in self._record_headers():
            if kind == _TILE_KIND and self.header.version == _WITH_TILES:
                continue
            is_window = kind == CacheKind.WINDOW and position % PAGE_TOKENS == 0 and cells > 0
            is_state = kind == CacheKind.STATE and position > 0 and cells == 1
            if not (is_window or is_state) or not size or (fingerprint and size != fingerprint.bytes_of(kind)):
                raise KvFileError("is damaged: it holds a cache that does not fit the model; save the slot again")
            data = self._checked(offset, cells * size, seeded=True)
            yield SideRecord(CacheKind(kind), position, data.reshape(cells, size))

    def tiles(self) -> Iterator[tuple[StoredTile, Pixels]]:
        """Reads and checks the tiles."""
        end = 0
        for offset, kind, position, cells, size in self._record_headers():
            if kind != _TILE_KIND:
                continue
            data = self._checked(offset, cells * size, seeded=True)
            tile = StoredTile._make((position, *_TILE.unpack(data[: _TILE.size].tobytes().ljust(_TILE.size)), offset))
            has_grid = tile.height * tile.width > 0 and 0 < tile.rows * tile.columns <= tile.tokens
            is_placed = end <= position <= self.header.tokens - tile.tokens
            if not has_grid or not is_placed or len(data) != _TILE.size + 3 * tile.height * tile.width:
                raise KvFileError("is damaged: it holds an image that does not fit its tokens; save the slot again")
            end = position + tile.tokens
            yield tile, _pixels_in(data, tile)

    def pixels(self, tile: StoredTile) -> Pixels:
        return _pixels_in(self._checked(tile.offset, _TILE.size + 3 * tile.height * tile.width, seeded=True), tile)

    def check_kv(self, fingerprint: Fingerprint | None) -> None:
        for index in range(self.header.blocks):
            self.block(index)
        for _ in self.records(fingerprint):
            pass

    def _record_headers(self) -> Iterator[tuple[int, int, int, int, int]]:
        """Yields the offset of each record's data, and the fields before it."""
        offset = self.header.block_offset(self.header.blocks)
        while self.header.magic == MAGIC and offset < self.size:
            kind, position, cells, size = _RECORD.unpack(self._checked(offset, _RECORD.size, seeded=True).data)
            offset += _RECORD.size + _SUM.size
            yield offset, kind, position, cells, size
            offset += cells * size + _SUM.size

    def _checked(self, offset: int, size: int, *, seeded: bool) -> Bytes:
        if offset + size + _SUM.size > self.size:
            raise _cut_short(self.size)
        framed = self._read(offset - _SUM.size, size + 2 * _SUM.size)
        data = framed[_SUM.size : -_SUM.size]
        seed, stored = (_SUM.unpack(part.data)[0] for part in (framed[: _SUM.size], framed[-_SUM.size :]))
        is_last = offset + size + _SUM.size == self.size
        found = xxhash.xxh3_64_intdigest(data.data, seed if seeded else 0)
        if found != stored or (is_last and stored != self.header.last_sum):
            raise KvFileError(f"is damaged: its {'KV' if seeded else 'token'} checksum is wrong; save the slot again")
        return data

    def _read(self, offset: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        if size and os.preadv(self._descriptor, [data.data], offset) != size:
            raise KvFileError("was cut short while it was read; try again once nothing is writing it")
        return data


def _pixels_in(data: Bytes, tile: StoredTile) -> Pixels:
    return data[_TILE.size :].reshape(tile.height, tile.width, 3)


def _cut_short(size: int) -> KvFileError:
    return KvFileError(f"is cut short, at {size} bytes; copy it again, or save the slot again")


def _own_header(start: bytes, size: int) -> Header:
    if not start:
        raise KvFileError("is empty; save the slot again")
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise KvFileError("is not a slot file of llmsrv or of llama-server; check the name")
    if len(start) < _TOKENS_AT:
        raise _cut_short(size)
    header = Header._make(_HEADER.unpack_from(start))
    if header.version not in VERSIONS:
        raise KvFileError(f"has format version {header.version}, not 1 to 4; upgrade llmsrv, or the file is damaged")
    intact = _SUM.unpack_from(start, _HEADER.size)[0] == xxhash.xxh3_64_intdigest(start[: _HEADER.size])
    if not intact or header.kv_tokens > header.tokens:
        raise KvFileError("is damaged: its header checksum is wrong; save the slot again")
    if size < (expected := header.block_offset(header.blocks)):
        raise _cut_short(size)
    if size > expected and header.version == _PLAIN:
        raise KvFileError(f"has {size - expected} stray bytes at its end; copy it again, or save the slot again")
    return header


def _llama_server_header(start: bytes, size: int) -> tuple[Header, int]:
    """Reads llama-server's header, and finds its tokens. Its KV has no checksum and names no model, so is not read."""
    if size < 12:
        raise _cut_short(size)
    magic, version, tokens, resume_point, list_version, listed = _LLAMA_SERVER_HEADER.unpack_from(start + bytes(12))
    if version not in _LLAMA_SERVER_VERSIONS:
        raise KvFileError(f"is in version {version} of llama-server's format, which is unknown here; send the prompt")
    tokens_at = 12
    if tokens and resume_point == -1:  # newer builds wrap the tokens in a list that can also hold images
        if list_version != 1 or tokens != listed + 4:
            raise KvFileError("holds images or is in a newer format of llama-server; send the prompt instead")
        tokens, tokens_at = listed, _LLAMA_SERVER_HEADER.size
    if size < tokens_at + 4 * tokens:
        raise _cut_short(size)
    return Header(magic, version, tokens, 0, 0, b"", b"", NO_PREFIX, 0), tokens_at
