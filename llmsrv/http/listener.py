"""The listening sockets."""

import errno
import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from llmsrv.system.errors import StartupError

BACKLOG = 2048


def listen(host: str, port: int, *, reuse_port: bool = False) -> socket.socket:
    """Binds the socket. Doing so before the model loads finds a port in use at once, and lets /health answer."""
    if host.endswith(".sock"):
        return _listen_on_file(Path(host))
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=BACKLOG, reuse_port=reuse_port)
    except (OSError, UnicodeError) as error:
        cause, hint = {
            errno.EADDRINUSE: ("the port is in use", "stop the program that has it, or choose another with --port"),
            errno.EACCES: ("permission denied", "choose a --port from 1024 up"),
        }.get(getattr(error, "errno", None) or 0, (str(error), "give --host an address of this machine"))
        raise StartupError(f"cannot listen on {host}:{port}: {cause}; {hint}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_local(listener: socket.socket) -> bool:
    return listener.family == socket.AF_UNIX or ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket, scheme: str) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


class SocketFile:
    """The file that a listener is bound to, if it has one."""

    def __init__(self, listener: socket.socket) -> None:
        path = Path(listener.getsockname()).absolute() if listener.family == socket.AF_UNIX else None
        self._bound = (path, path.stat()) if path else None

    def remove(self) -> None:
        """Removes the file. Call it while the socket still listens, or the next server may have taken the name."""
        if self._bound:
            (path, made), self._bound = self._bound, None
            with suppress(OSError):
                if os.path.samestat(path.stat(), made):
                    path.unlink()


class Listeners:
    """One socket for each host. All have one port, which the first chooses if it is 0."""

    def __init__(self, hosts: Sequence[str], port: int, *, reuse_port: bool = False) -> None:
        self.sockets: list[socket.socket] = []
        self._files: list[SocketFile] = []
        try:
            for host in hosts:
                self.sockets.append(listener := listen(host, port, reuse_port=reuse_port))
                self._files.append(SocketFile(listener))
                if listener.family != socket.AF_UNIX:
                    port = listener.getsockname()[1]
        except StartupError:
            self.remove_files()
            for listener in self.sockets:
                listener.close()
            raise

    def remove_files(self) -> None:
        for file in self._files:
            file.remove()


def _listen_on_file(path: Path) -> socket.socket:
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # left by a server that has gone
        return socket.create_server(str(path), family=socket.AF_UNIX, backlog=BACKLOG)
    except OSError as error:
        raise StartupError(f"cannot listen on {str(path)!r}: {error}; give --host another path") from error
