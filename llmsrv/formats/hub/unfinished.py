"""Downloads files so that a later run can go on with them. The hub's own client starts again from the first byte."""

import hashlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from io import BufferedRandom
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from llmsrv.system.errors import StartupError
from llmsrv.system.units import size_text

log = logging.getLogger(__name__)

_FOLDER = "llmsrv-unfinished"  # within a repository's folder, with FILE/ETAG in it
_TIMEOUT_SECONDS = 30
_LOOK_SECONDS = 0.25  # at another process's download
_MOST_AT_ONCE = 4

OnBytes = Callable[[int], None]  # hears how many are there; if it raises, the download ends


class Blob(NamedTuple):
    name: str  # in the repository
    url: str
    size: int
    sha256: str | None
    path: Path  # in the repository's folder, as blobs/ETAG

    @property
    def part(self) -> Path:
        return self.path.parents[1] / _FOLDER / quote(self.name, safe="") / self.path.name


def unfinished_in(repo_folder: Path) -> dict[str, Path]:
    """Gives the files that have been begun, by their names in the repository."""
    return {unquote(path.parent.name): path for path in repo_folder.glob(f"{_FOLDER}/*/*") if path.is_file()}


def fetch_blobs(blobs: list[Blob], headers: dict[str, str], on_bytes: OnBytes) -> None:
    """Fetches several files at once. The first failure stops the others, and what has come is kept."""
    done, stopped = dict.fromkeys(blobs, 0), threading.Event()

    def note(blob: Blob, count: int) -> None:
        if stopped.is_set():
            raise CancelledError
        done[blob] = count
        on_bytes(sum(done.values()))

    pool = ThreadPoolExecutor(_MOST_AT_ONCE)
    try:
        for future in as_completed(pool.submit(_fetch, blob, headers, partial(note, blob)) for blob in blobs):
            future.result()
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
    for blob in blobs:
        with suppress(OSError):
            blob.part.parent.rmdir()
            blob.part.parents[1].rmdir()


def _fetch(blob: Blob, headers: dict[str, str], on_bytes: OnBytes) -> None:
    with _turn_at(blob, on_bytes):
        if blob.path.exists():
            return
        blob.part.parent.mkdir(parents=True, exist_ok=True)
        blob.path.parent.mkdir(exist_ok=True)
        for other in set(blob.part.parent.iterdir()) - {blob.part}:  # of a version that the hub has since replaced
            other.unlink()
        with blob.part.open("ab+") as file:
            if file.tell():
                log.info("resuming %s after %s", blob.name, size_text(file.tell()))
            while file.tell() < blob.size:
                _append(blob, headers, file, on_bytes)
            if not _is_right(blob, file):
                blob.part.unlink()
                raise StartupError(f"{blob.name!r} arrived damaged, and was deleted; try again")
        blob.part.replace(blob.path)


@contextmanager
def _turn_at(blob: Blob, on_bytes: OnBytes) -> Iterator[None]:
    """Holds the lock that the hub's client takes for this file. While it waits, it reports the holder's progress."""
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    repo_folder = blob.path.parents[1]
    lock = repo_folder.parent / ".locks" / repo_folder.name / f"{blob.path.name}.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        for tries in itertools.count():
            with suppress(TimeoutError):
                held.enter_context(WeakFileLock(lock, timeout=_LOOK_SECONDS))
                break
            if not tries:
                log.info("waiting for another download of %s", blob.name)
            on_bytes(_size_of(blob.part))
        yield


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _append(blob: Blob, headers: dict[str, str], file: BufferedRandom, on_bytes: OnBytes) -> None:
    """Makes one request, which is repeated while the hub is busy or away, and raises unless it brought more."""
    from httpx2 import TransportError
    from huggingface_hub import hf_raise_for_status
    from huggingface_hub.utils import http_stream_backoff  # type: ignore[attr-defined]

    start, size = file.tell(), blob.size
    headers = headers | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-{size - 1}"} if start else {})
    request = http_stream_backoff("GET", blob.url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True)
    try:
        with request as got:
            hf_raise_for_status(got)
            if got.status_code == HTTPStatus.OK:  # the hub ignores ranges
                file.truncate(file.seek(0))
            elif got.headers.get("Content-Range") != f"bytes {start}-{size - 1}/{size}":
                raise ValueError("the hub sent another part of the file than was asked for")
            for chunk in got.iter_bytes():
                file.write(chunk)
                on_bytes(file.tell())
                if file.tell() > size:
                    return
    except TransportError:
        if file.tell() <= start:
            raise
    if file.tell() <= start:
        raise ValueError("the hub cut the file short")


def _is_right(blob: Blob, file: BufferedRandom) -> bool:
    if file.tell() != blob.size:
        return False
    file.seek(0)
    return blob.sha256 is None or hashlib.file_digest(file, "sha256").hexdigest() == blob.sha256
