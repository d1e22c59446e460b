"""The Quart app on Hypercorn. Most settings here replace a default that would cut a stream."""

import errno
import logging
import socket
from collections.abc import Awaitable, Callable

import hypercorn.asyncio
from hypercorn.config import Config
from quart import Quart

from llmsrv.errors import StartupError
from llmsrv.http import kv, metrics, native, openai, ops, slots, ui
from llmsrv.http.state import EXTENSION, Served
from llmsrv.http.wire import MOST_BODY_BYTES, error_reply

_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    """Bound before the model loads, so that a port in use is found at once and /health can answer meanwhile."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause, mend = {
            errno.EADDRINUSE: ("the port is in use", "stop the program that has it, or choose another with --port"),
            errno.EACCES: ("permission denied", "choose a --port from 1024 up"),
        }.get(getattr(error, "errno", None) or 0, (str(error), "give --host an address of this machine"))
        raise StartupError(f"cannot listen on {host}:{port}: {cause}; {mend}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class WebServer:
    def __init__(self) -> None:
        self._app = Quart("llmsrv", static_folder=None)
        self._app.config.update(RESPONSE_TIMEOUT=None, BODY_TIMEOUT=600, MAX_CONTENT_LENGTH=MOST_BODY_BYTES)
        self._app.register_error_handler(Exception, error_reply)
        for module in (kv, metrics, native, openai, ops, slots, ui):
            self._app.register_blueprint(module.routes)

    def open(self, state: Served) -> None:
        """Until this, the API answers 503."""
        self._app.extensions[EXTENSION] = state

    async def serve(self, listener: socket.socket, until: Callable[[], Awaitable[object]]) -> None:
        """Takes over the socket. Once `until` returns, it stops listening and waits for open connections."""
        config = Config()
        config.bind = [f"fd://{listener.detach()}"]
        config.backlog = _BACKLOG
        config.keep_alive_timeout = 75
        config.keep_alive_max_requests = 2**31
        config.h2_max_concurrent_streams = 4096
        config.graceful_timeout = 2**31  # the caller cancels
        config.errorlog = logging.getLogger("hypercorn.error")
        await hypercorn.asyncio.serve(self._app, config, shutdown_trigger=until)
