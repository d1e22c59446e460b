"""The disk tier: one file for each full block of tokens, named by a hash of all the tokens up to its end.

The engine thread alone keeps the books. One other thread writes and deletes, in the order in which it is asked.
"""

import hashlib
import logging
import os
import re
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llmsrv.errors import StartupError
from llmsrv.graph import Bytes, CacheKind
from llmsrv.graph.fingerprint import Fingerprint
from llmsrv.kv import kvfile
from llmsrv.kv.files import open_regular, replacing, sweep_unfinished
from llmsrv.kv.kvfile import BLOCK_TOKENS, KvFile, KvFileError
from llmsrv.kv.stored import Extra, StoredKv

log = logging.getLogger(__name__)

_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32})\.kv")
_MOST_UNWRITTEN_BYTES = 256 << 20

Contents = tuple[Bytes, list[Extra]]


@dataclass(slots=True, eq=False)
class _Entry:
    key: bytes
    prefix: bytes
    size: int
    unwritten: Contents | None = None
    lost: bool = False  # set by whichever thread finds that its file is no good

    @property
    def name(self) -> str:
        return f"{self.key.hex()}-{self.prefix.hex()}.kv"


class DiskTier:
    def __init__(self, path: Path, capacity: int, fingerprint: Fingerprint, window: int = 0) -> None:
        self.size = 0
        self.capacity = capacity
        self._path = path
        self._fingerprint = fingerprint
        self._root = _hash(fingerprint.model + fingerprint.numerics)
        self._window = window
        self._plain_size = kvfile.file_bytes(BLOCK_TOKENS, BLOCK_TOKENS, fingerprint.cell_bytes)
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # least recently used first
        self._following: defaultdict[bytes, set[bytes]] = defaultdict(set)
        self._writer = ThreadPoolExecutor(1, "disk-writer")
        self._asked = self._written = 0  # in bytes, each counted by one thread
        self._failing = False
        entry_size = self._plain_size + min(window, BLOCK_TOKENS) * fingerprint.window_bytes + fingerprint.state_bytes
        if capacity < entry_size:
            raise StartupError(f"--cache-disk-size is too small for one entry; give {(entry_size >> 20) + 1} or more")
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not os.access(path, os.W_OK | os.X_OK):
                raise PermissionError("it is not writable")
            sweep_unfinished(path)
            self._take_stock()
        except OSError as error:
            raise StartupError(
                f"cannot use --cache-disk-path {str(path)!r} ({error}); give a writable folder"
            ) from error

    def find(self, tokens: Sequence[int]) -> StoredKv:
        found: list[_Entry] = []
        for key in self._keys(tokens):
            if (entry := self._entries.get(key)) is None or entry.lost:
                break
            found.append(entry)
        if found:
            self._touch(found[-1].key)
            self._writer.submit(os.utime, self._path / found[-1].name)  # so that a restart knows what is in use
        return StoredKv(
            len(found) * BLOCK_TOKENS, lambda index: self._block(found[index]), partial(self._extras, found)
        )

    def keep(
        self, tokens: Sequence[int], keys: list[bytes], length: int, export: Callable[[int, int], Contents]
    ) -> None:
        """Stores the full blocks of tokens[:length] that come after `keys`, and appends theirs to it."""
        while (start := len(keys) * BLOCK_TOKENS) + BLOCK_TOKENS <= length:
            block, prefix = tokens[start : start + BLOCK_TOKENS], keys[-1] if keys else self._root
            key = _next_key(prefix, block)
            known = self._entries.get(key)
            reachable = prefix in self._entries or not keys
            if reachable and (known is None or known.lost):
                if self._asked - self._written >= _MOST_UNWRITTEN_BYTES:
                    return  # the disk is behind, and must not slow the streams
                contents = export(start, start + BLOCK_TOKENS)
                entry = _Entry(key, prefix, self._plain_size + sum(map(kvfile.extra_bytes, contents[1])), contents)
                self._add(entry)
                self._trim()
                if key in self._entries:
                    self._asked += entry.size
                    self._writer.submit(self._write, entry, block)
            keys.append(key)

    def forget(self, tokens: Sequence[int], keep: int) -> None:
        """Deletes the entries that hold any of these tokens past the first `keep`, and all that follow from them."""
        for key in list(self._keys(tokens))[keep // BLOCK_TOKENS :]:
            self._remove(key)

    def flushed(self) -> Future[None]:
        """Done once the files are as the books say now."""
        return self._writer.submit(lambda: None)

    def _keys(self, tokens: Sequence[int]) -> Iterator[bytes]:
        key = self._root
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            key = _next_key(key, tokens[end - BLOCK_TOKENS : end])
            yield key

    def _take_stock(self) -> None:
        named = [(match, path.lstat()) for path in self._path.iterdir() if (match := _NAME.fullmatch(path.name))]
        for match, status in sorted(named, key=lambda pair: pair[1].st_mtime_ns):
            self._add(_Entry(bytes.fromhex(match[1]), bytes.fromhex(match[2]), status.st_size))
        self._trim()

    def _add(self, entry: _Entry) -> None:
        replaced = self._entries.get(entry.key)
        self.size += entry.size - (replaced.size if replaced else 0)
        self._entries[entry.key] = entry
        self._following[entry.prefix].add(entry.key)
        self._touch(entry.key)

    def _touch(self, key: bytes) -> None:
        """Earlier blocks become the more recent, so that a conversation is evicted from its end."""
        for _ in range(len(self._entries)):  # bounded, since names on disk could form a loop
            if key not in self._entries:
                break
            self._entries.move_to_end(key)
            key = self._entries[key].prefix

    def _trim(self) -> None:
        while self.size > self.capacity:
            self._remove(next(iter(self._entries)))

    def _remove(self, first: bytes) -> None:
        keys = [first]
        for key in keys:
            keys += self._following.pop(key, ())
            if entry := self._entries.pop(key, None):
                self.size -= entry.size
                self._writer.submit(self._delete, entry)
                self._following[entry.prefix].discard(key)
                if not self._following[entry.prefix]:
                    del self._following[entry.prefix]

    def _write(self, entry: _Entry, tokens: Sequence[int]) -> None:
        assert entry.unwritten is not None
        block, extras = entry.unwritten
        try:
            with replacing(self._path / entry.name, durable=False) as file:  # a torn entry is only a miss
                kvfile.write(file, self._fingerprint, tokens, [block], entry.prefix, extras)
        except OSError as error:
            entry.lost = True
            if not self._failing:
                log.warning("cannot write to the disk cache (%s); make room in --cache-disk-path", error.strerror)
        self._failing, entry.unwritten = entry.lost, None
        self._written += entry.size

    def _delete(self, entry: _Entry) -> None:
        with suppress(OSError):
            (self._path / entry.name).unlink()

    def _block(self, entry: _Entry) -> Bytes:
        if contents := entry.unwritten:
            return contents[0]
        with self._opened(entry) as file:
            return file.block(0)

    def _extras(self, entries: list[_Entry], stop: int) -> Iterator[Extra]:
        """From the last entries: back to the last state before `stop`, and a window before that."""
        found: list[Extra] = []
        reach = None if self._fingerprint.state_bytes else stop - stop % BLOCK_TOKENS - self._window
        for index in reversed(range(-(-stop // BLOCK_TOKENS))):
            if reach is not None and (index + 1) * BLOCK_TOKENS <= reach:
                break
            if contents := entries[index].unwritten:
                extras = contents[1]
            else:
                with self._opened(entries[index]) as file:
                    extras = list(file.extras(self._fingerprint))
            states = [each.position for each in extras if each.kind is CacheKind.STATE and each.position <= stop]
            if reach is None and states:
                reach = states[-1] - self._window
            found[:0] = extras
        yield from found

    @contextmanager
    def _opened(self, entry: _Entry) -> Iterator[KvFile]:
        try:
            file = KvFile(open_regular(self._path / entry.name))
            header = file.header
            whole = (header.kv_tokens, header.cell_bytes) == (BLOCK_TOKENS, self._fingerprint.cell_bytes)
            if not whole or _next_key(header.prefix, file.tokens()) != entry.key:
                raise KvFileError("is not the entry that its name says")
            yield file
        except (OSError, KvFileError):
            entry.lost = True
            raise


def _hash(data: bytes) -> bytes:
    """Cryptographic, so that no client can craft a prompt that is served another's KV."""
    return hashlib.sha256(data).digest()[:16]


def _next_key(prefix: bytes, tokens: Sequence[int]) -> bytes:
    return _hash(prefix + array("I", tokens).tobytes())
