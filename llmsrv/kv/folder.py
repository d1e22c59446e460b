"""The folder of slot files. Every method waits for the disk."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from llmsrv.errors import RequestError, ServerError, StartupError
from llmsrv.graph import Bytes
from llmsrv.graph.fingerprint import Fingerprint
from llmsrv.kv import kvfile
from llmsrv.kv.files import UNFINISHED_PREFIX, open_regular, replacing, sweep_unfinished
from llmsrv.kv.kvfile import KvFile, KvFileError
from llmsrv.kv.stored import Extra, StoredKv

_MOST_NAME_BYTES = 255


@dataclass(frozen=True)
class SavedSlot:
    tokens: list[int]
    kv: StoredKv | None  # None if it must be computed again
    size: int


@dataclass(frozen=True)
class Listing:
    name: str
    size: int
    modified: float
    tokens: int | None
    problem: str | None  # as far as its header shows


def check_name(name: str) -> None:
    if not _is_plain(name):
        raise RequestError(
            f"`filename` must be a plain name of 1 to {_MOST_NAME_BYTES} bytes: no /, \\ or control character"
        )


def _is_plain(name: str) -> bool:
    return (
        name not in ("", ".", "..")
        and len(name.encode(errors="replace")) <= _MOST_NAME_BYTES
        and not name.startswith(UNFINISHED_PREFIX)
        and not any(letter in "/\\" or unicodedata.category(letter) in ("Cc", "Cs") for letter in name)
    )


def check_folder(path: Path) -> None:
    if not path.is_dir():
        raise StartupError(f"--slot-save-path {str(path)!r} is not a folder; make it first")


class SlotFolder:
    def __init__(self, path: Path, fingerprint: Fingerprint) -> None:
        self._path = path
        self._fingerprint = fingerprint
        sweep_unfinished(path)

    def save(self, name: str, tokens: list[int], blocks: Iterable[Bytes], extras: Iterable[Extra] = ()) -> int:
        with self._about(name, "saved") as path:
            with suppress(FileNotFoundError):
                _check_is_slot_file(path)
            with replacing(path, durable=True) as file:
                return kvfile.write(file, self._fingerprint, tokens, blocks, extras=extras)

    def load(self, name: str, window: int, vocabulary_size: int) -> SavedSlot:
        """Checks every byte first."""
        with self._about(name, "read") as path:
            file = self._open(path)
            header, mine = file.header, self._fingerprint
            if header.tokens >= window:
                raise KvFileError(f"holds {header.tokens} tokens, and a slot here holds {window - 1}; raise -c")
            tokens = file.tokens()
            if max(tokens, default=0) >= vocabulary_size:
                raise KvFileError("holds tokens that this model lacks; start the server with the model that saved it")
            usable = (header.numerics, header.cell_bytes) == (mine.numerics, mine.cell_bytes)
            file.check_kv(mine if usable else None)
            stored = StoredKv(header.kv_tokens, file.block, lambda _: file.extras())
            return SavedSlot(tokens, stored if usable else None, file.size)

    def delete(self, name: str) -> None:
        with self._about(name, "deleted") as path:
            _check_is_slot_file(path)
            path.unlink()

    def listing(self) -> list[Listing]:
        found = []
        for path in sorted(self._path.glob("*")):
            with suppress(OSError, KvFileError):
                if _is_plain(path.name):
                    _check_is_slot_file(path)
                    found.append(self._describe(path))
        return found

    def _describe(self, path: Path) -> Listing:
        status = path.stat()
        try:
            return Listing(path.name, status.st_size, status.st_mtime, self._open(path).header.tokens, None)
        except KvFileError as error:
            return Listing(path.name, status.st_size, status.st_mtime, None, f"it {error}")

    def _open(self, path: Path) -> KvFile:
        file = KvFile(open_regular(path))
        if file.header.magic == kvfile.MAGIC and file.header.model != self._fingerprint.model:
            raise KvFileError("was saved with other weights; start the server with the model that saved it")
        if file.header.prefix != kvfile.NO_PREFIX:
            raise KvFileError("is an entry of the disk cache, and not a saved slot; check the name")
        return file

    @contextmanager
    def _about(self, name: str, done: str) -> Iterator[Path]:
        check_name(name)
        try:
            yield self._path / name
        except KvFileError as error:
            raise RequestError(f"{name!r} {error}") from error
        except OSError as error:
            if isinstance(error, FileNotFoundError) and self._path.is_dir():
                raise RequestError(f"there is no saved slot named {name!r}; GET /slots/files lists them") from error
            mend = "check the room and the permissions in --slot-save-path"
            raise ServerError(f"{name!r} could not be {done}: {error.strerror}; {mend}") from error


def _check_is_slot_file(path: Path) -> None:
    """The folder may hold other things, which are not ours to replace or delete."""
    with os.fdopen(open_regular(path), "rb") as file:
        start = file.read(len(kvfile.MAGIC))
    if not kvfile.MAGIC.startswith(start) and not start.startswith(kvfile.LLAMA_SERVER_MAGIC):
        raise KvFileError("is some other kind of file, which is left alone; use another name")
