"""Where a client's images may come from: its request, and whatever else the operator allows."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from llmsrv.media.folder import read_file
from llmsrv.media.limits import ImageError

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]{1,30}(?=:)", re.IGNORECASE)


def kind_of(url: str) -> Literal["inline", "file", "web"]:
    """Tells where an image is. A text that is no URL is taken for base64."""
    scheme = found[0].lower() if (found := _SCHEME.match(url)) else "data"
    if scheme in ("http", "https"):
        return "web"
    if scheme in ("data", "file"):
        return "inline" if scheme == "data" else "file"
    what = f"a {scheme}: URL" if scheme in ("blob", "ftp", "gs") else "a URL of another scheme than data, file or http"
    raise ImageError(f"is {what}, which llmsrv cannot open; send the image as a data: URL")


class Sources:
    def __init__(self, folder: Path | None = None, hosts: Sequence[str] = ()) -> None:
        self._folder = folder
        self._fetcher = None
        if hosts:
            from llmsrv.media.fetch import Fetcher  # its client is slow to import

            self._fetcher = Fetcher(hosts)

    def read(self, url: str) -> bytes:
        """Reads a file: URL, and blocks."""
        return read_file(url, self._folder)

    async def fetch(self, url: str, on_bytes: Callable[[int], None], seconds: float) -> bytes:
        if self._fetcher is None:
            raise ImageError(
                "is a URL, and this server fetches none for a client; "
                "send the image as a data: URL, or start the server with its host in --media-hosts"
            )
        return await self._fetcher.fetch(url, on_bytes, seconds)
