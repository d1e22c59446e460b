"""Who may call: API keys, and which sites' pages."""

import hashlib
import hmac
import ipaddress
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlsplit

from werkzeug.datastructures import Headers
from werkzeug.exceptions import Forbidden, Unauthorized

# A browser cannot set headers on a WebSocket, so it offers its key, in hex, as a subprotocol.
_KEY_PROTOCOL = "llmsrv.key."


@dataclass(frozen=True)
class Access:
    keys: tuple[str, ...]
    origins: tuple[str, ...]  # "*" is all
    local: bool  # the server listens on this machine only

    def check_key(self, headers: Headers) -> None:
        # Digests have one length, so the time taken does not tell a key's length either.
        offered = [hashlib.sha256(key).digest() for key in _offered_keys(headers)] if self.keys else []
        if self.keys and not sum(hmac.compare_digest(each, known) for each in offered for known in self._digests):
            raise Unauthorized("Invalid API Key")

    def check_origin(self, headers: Headers) -> None:
        """Refuses the request itself: a browser would hide the reply from the page, but only after the work is done."""
        origin = headers.get("Origin")
        if origin is not None and not self.lists(origin) and not self._is_own(origin, headers):
            raise Forbidden(f"pages from {origin[:200]!r} may not call this server; allow them with --cors-origins")

    def cors_headers(self, headers: Headers) -> dict[str, str]:
        origin = headers.get("Origin")
        if origin is None or not self.lists(origin) or not origin.isprintable():
            return {}
        granted = {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Allow-Credentials": "true",
            "Access-Control-Expose-Headers": "Retry-After",
            "Vary": "Origin",
        }
        if "Access-Control-Request-Method" in headers:
            granted |= {
                "Access-Control-Allow-Methods": "GET, POST, DELETE",
                "Access-Control-Allow-Headers": headers.get("Access-Control-Request-Headers", "*"),
                "Access-Control-Allow-Private-Network": "true",
                "Access-Control-Max-Age": "600",
            }
        return granted

    def lists(self, origin: str) -> bool:
        return "*" in self.origins or origin.lower() in self.origins

    @cached_property
    def _digests(self) -> list[bytes]:
        return [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in self.keys]

    def _is_own(self, origin: str, headers: Headers) -> bool:
        if headers.get("Sec-Fetch-Site") == "same-origin":  # the browser's word, which holds behind a proxy too
            return True
        try:
            parts = urlsplit(origin)
        except ValueError:
            return False
        if not parts.hostname or parts.netloc.lower() != headers.get("Host", "").lower():
            return False
        # Another site can point its own name at 127.0.0.1, and its pages then look like ours.
        return bool(self.keys) or not self.local or _cannot_be_repointed(parts.hostname)


def _cannot_be_repointed(host: str) -> bool:
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return True
    return host == "localhost" or host.endswith(".localhost")


def _offered_keys(headers: Headers) -> list[bytes]:
    scheme, _, rest = headers.get("Authorization", "").partition(" ")
    texts = [rest if scheme.lower() == "bearer" else scheme, headers.get("X-Api-Key", "")]
    keys = [text.strip(" \t").encode("latin-1", errors="replace") for text in texts if text]
    for protocol in headers.get("Sec-WebSocket-Protocol", "").split(",")[:2]:
        with suppress(ValueError):
            keys += [bytes.fromhex(protocol.strip().removeprefix(_KEY_PROTOCOL))] if _KEY_PROTOCOL in protocol else []
    return keys
