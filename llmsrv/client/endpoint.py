"""Works out where a server is from the address that a user typed."""

import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    root: str = ""  # where /health, /metrics and /slots are
    api: str = "/v1"
    key: str = field(default="", repr=False)
    tls: ssl.SSLContext | None = None
    socket_file: str | None = None  # if set, the host only fills the Host header

    @classmethod
    def parse(cls, address: str, key: str, trust: Callable[[], ssl.SSLContext]) -> "Endpoint":
        """Parses a server's root, the base that OpenAI's clients take, or a whole route, or raises ValueError."""
        if "://" not in address and ".sock/" in f"{address}/":
            if not address.isprintable():
                raise ValueError(address)
            stem, _, path = f"{address.removeprefix('unix:')}/".rpartition(".sock/")
            return cls("localhost", 80, *_root_and_api(f"/{path}"), key, socket_file=f"{stem}.sock")
        whole = f"127.0.0.1:{address}" if address.isdecimal() else address
        parts = urlsplit(whole if "://" in whole else f"http://{whole}")
        host = (parts.hostname or "").encode("idna").decode()
        odd = "@" in parts.netloc or parts.query or parts.port == 0 or " " in host or not host.isprintable()
        if parts.scheme not in ("http", "https") or not host or odd:
            raise ValueError(address)
        secure = parts.scheme == "https"
        port = parts.port or (443 if secure else 80 if "://" in whole else 8080)
        return cls(host, port, *_root_and_api(parts.path), key, trust() if secure else None)

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    @property
    def name(self) -> str:
        return (self.socket_file or self.authority) + self.root

    @property
    def origin(self) -> str:
        if self.socket_file:
            return f"unix:{self.socket_file}"
        return f"{'https' if self.tls else 'http'}://{self.authority}"

    @property
    def url(self) -> str:
        return self.origin + self.api


def _root_and_api(path: str) -> tuple[str, str]:
    path = quote(path.rstrip("/"), safe="/%:")
    api = path.removesuffix("/chat/completions").removesuffix("/completions")
    if api == path and not path.endswith("/v1"):
        api += "/v1"
    return api.removesuffix("/v1"), api
