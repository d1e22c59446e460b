"""Fetches an image's URL from the hosts that the operator allows. Only a server that allows some imports this."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import aclosing
from io import BytesIO

import httpx2

from llmsrv import __version__
from llmsrv.media.limits import ImageError, check_file_bytes

_MOST_REDIRECTS = 5
_USUAL_PORTS = {"http": 80, "https": 443}
_HEADERS = {"User-Agent": f"llmsrv/{__version__}", "Accept": "image/*", "Accept-Encoding": "identity"}
_COMPRESSION = re.compile(r"\b(gzip|deflate|br|zstd|compress)\b")
_INSTEAD = "send the image as a data: URL"


class Fetcher:
    def __init__(self, hosts: Sequence[str]) -> None:
        """Allows each NAME or *.NAME on its scheme's usual port, and each NAME:PORT on that port."""
        self._hosts = frozenset(hosts)
        self._tls = httpx2.create_ssl_context()

    async def fetch(self, url: str, on_bytes: Callable[[int], None], seconds: float) -> bytes:
        """Gives the file, or raises ImageError. `on_bytes` hears the size of each piece, and may raise."""
        try:
            # A bare transport keeps no cookies, follows no redirect by itself, and logs no URL.
            async with asyncio.timeout(seconds), httpx2.AsyncHTTPTransport(verify=self._tls) as transport:
                return await self._follow(httpx2.URL(url), transport, on_bytes)
        except TimeoutError:
            raise ImageError(f"did not arrive in time; try again, or {_INSTEAD}") from None
        except (httpx2.InvalidURL, UnicodeError):
            raise ImageError(f"is not a valid URL; correct it, or {_INSTEAD}") from None
        except (httpx2.HTTPError, OSError) as error:
            raise ImageError(f"could not be fetched ({type(error).__name__}); try again, or {_INSTEAD}") from None

    async def _follow(
        self, url: httpx2.URL, transport: httpx2.AsyncHTTPTransport, on_bytes: Callable[[int], None]
    ) -> bytes:
        for redirects in range(_MOST_REDIRECTS + 1):
            if not self._allows(url):
                how = "is redirected to" if redirects else "is on"
                raise ImageError(f"{how} a host that --media-hosts does not list; have it added there, or {_INSTEAD}")
            request = httpx2.Request("GET", url, headers=_HEADERS)
            async with aclosing(await transport.handle_async_request(request)) as reply:
                if not reply.has_redirect_location:
                    return await _body(reply, on_bytes)
                url = url.join(reply.headers["Location"])
        raise ImageError(f"is redirected over {_MOST_REDIRECTS} times; send its final URL")

    def _allows(self, url: httpx2.URL) -> bool:
        if url.scheme not in _USUAL_PORTS or not url.raw_host:
            return False
        host, usual = url.raw_host.decode().lower().removesuffix("."), _USUAL_PORTS[url.scheme]
        port = usual if url.port is None else url.port
        labels = host.split(".")
        names = [host, *(".".join(["*", *labels[at:]]) for at in range(1, min(len(labels), 128)))]
        return any(f"{name}:{port}" in self._hosts or (port == usual and name in self._hosts) for name in names)


async def _body(reply: httpx2.Response, on_bytes: Callable[[int], None]) -> bytes:
    if reply.status_code != 200:
        raise ImageError(f"could not be fetched (status {reply.status_code}); check the URL, or {_INSTEAD}")
    if found := _COMPRESSION.search(reply.headers.get("Content-Encoding", "").lower()):
        raise ImageError(
            f"came with Content-Encoding: {found[0]}, which llmsrv did not ask for; serve it without, or {_INSTEAD}"
        )
    if (declared := reply.headers.get("Content-Length", "")).isdecimal():
        check_file_bytes(int(declared[:20]))
    file = BytesIO()
    async for piece in reply.aiter_raw():
        check_file_bytes(file.tell() + len(piece))
        on_bytes(len(piece))
        file.write(piece)
    return file.getvalue()
