"""Makes HTTP/1.1 requests, counts their bytes, and hands over each piece of a reply with the time that it came.

This is written on h11 and not on a full client such as httpx, because bench needs three things that those hide or cost.
It counts the bytes on the wire, headers and framing included. It notes a token's time as the socket delivers it, and
not when a task next runs. And it spends one callback on a token, since it often shares cores with the server it times.
"""

import asyncio
import os
import ssl
import time
from collections.abc import Callable

import h11

from llmsrv import __version__
from llmsrv.client.endpoint import Endpoint

_MOST_BODY_BYTES = 16 << 20
_LINGER_SECONDS = 0.1

Reader = Callable[[bytes, float], bool]  # True once it has all that it needs


class RequestFailedError(Exception):
    """Says why a request failed. `kind` is one of the words that docs/bench.md lists."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Exchange(asyncio.Protocol):
    """Carries out one request, on a connection of its own."""

    def __init__(self, reader: Reader | None = None) -> None:
        """Makes an exchange whose `reader` gets the body of a 200. Any other body is kept in `body`."""
        self.status = 0
        self.content_type = ""
        self.body = bytearray()
        self.sent = self.received = 0
        self._reader = reader
        self._satisfied = False
        self._http = h11.Connection(h11.CLIENT)
        self._ended: asyncio.Future[RequestFailedError | None] = asyncio.get_running_loop().create_future()

    async def run(self, endpoint: Endpoint, path: str, body: bytes | None, seconds: float) -> None:
        loop, request = asyncio.get_running_loop(), self._request(endpoint, path, body)
        try:
            async with asyncio.timeout(seconds) as limit:
                transport, _ = await (
                    loop.create_unix_connection(lambda: self, endpoint.socket_file)
                    if endpoint.socket_file
                    else loop.create_connection(lambda: self, endpoint.host, endpoint.port, ssl=endpoint.tls)
                )
                try:
                    transport.write(request)
                    self.sent = len(request)
                    failure = await self._ended
                finally:
                    transport.abort()
        except ssl.SSLCertVerificationError as error:
            hint = "name it with --cacert"
            raise RequestFailedError(
                "connect", f"its certificate is not trusted ({error.verify_message}); {hint}"
            ) from error
        except OSError as error:
            if limit.expired():
                raise RequestFailedError("timeout", f"no whole reply in {seconds:g} s; raise --timeout") from error
            # asyncio's own words hold the address, which would keep equal failures from being counted together.
            cause = os.strerror(error.errno) if error.errno and isinstance(error, ConnectionError) else str(error)
            hint = "start the server, or check the address and whether it is http or https"
            raise RequestFailedError("connect", f"cannot connect ({cause or 'closed at once'}); {hint}") from error
        if failure and not self._satisfied:
            raise failure

    def _request(self, endpoint: Endpoint, path: str, body: bytes | None) -> bytes:
        headers: list[tuple[str, str | bytes]] = [
            ("Host", endpoint.authority),
            ("User-Agent", f"llmsrv-bench/{__version__}"),
            ("Accept-Encoding", "identity"),
            ("Connection", "close"),
        ]
        if endpoint.key:
            headers.append(("Authorization", b"Bearer " + os.fsencode(endpoint.key)))
        if body is not None:
            headers += [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
        head = h11.Request(method="GET" if body is None else "POST", target=path, headers=headers)  # type: ignore[arg-type]
        return self._http.send(head) + (body or b"")

    def data_received(self, data: bytes) -> None:
        now = time.perf_counter()
        self.received += len(data)
        self._http.receive_data(data)
        try:
            while not self._ended.done() and (event := self._http.next_event()) is not h11.NEED_DATA:
                if type(event) is h11.Data:
                    self._take(event.data, now)
                elif type(event) is h11.Response:
                    self.status = event.status_code
                    self.content_type = dict(event.headers).get(b"content-type", b"").decode("latin-1")
                elif type(event) is not h11.InformationalResponse:
                    self._end(None)
        except h11.RemoteProtocolError:
            if data:
                self._end(RequestFailedError("malformed", "the reply is not valid HTTP/1.1; is the address right?"))
            else:
                where = "in the middle of the reply" if self.status else "with no reply"
                self._end(RequestFailedError("cut", f"the connection closed {where}"))
        except RequestFailedError as failure:
            self._end(failure)

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"")  # which ends a body that has no length, and cuts any other

    def _take(self, data: bytes, now: float) -> None:
        if self._reader is None or self.status != 200:
            self.body += data
            if len(self.body) > _MOST_BODY_BYTES:
                raise RequestFailedError("malformed", f"the reply is over {_MOST_BODY_BYTES >> 20} MiB")
        elif not self._satisfied and self._reader(data, now):
            self._satisfied = True
            # The body's end is due at once, and hanging up before it would look like a cancellation.
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._end, None)

    def _end(self, failure: RequestFailedError | None) -> None:
        if not self._ended.done():
            self._ended.set_result(failure)


async def get(endpoint: Endpoint, path: str, seconds: float) -> Exchange:
    exchange = Exchange()
    await exchange.run(endpoint, path, None, seconds)
    return exchange
