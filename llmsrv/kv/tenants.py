"""Whose a cached prefix, a slot or a saved file is."""

import hashlib
from dataclasses import dataclass
from typing import Literal, NamedTuple

from llmsrv.kv.adapters import Applied


class Root(NamedTuple):
    """What two prompts must have in common, beside their tokens, to share KV."""

    tenant: str = ""  # empty unless tenants are kept apart
    salt: bytes = b""  # from `salt_digest`
    adapters: tuple[Applied, ...] = ()


@dataclass(frozen=True)
class Tenant:
    """The keys of one name, or else one key."""

    name: str = ""  # empty on a server with no key
    # "apart" from the server's other tenants, or "shared" with them by choice. The only tenant is "alone", and is
    # served as if there were no key, unless it has a name. Then it is the "first", kept apart from any that may follow.
    standing: Literal["apart", "shared", "alone", "first"] = "alone"

    @property
    def space(self) -> str:
        """Gives the name under which its cache and its slots' contents are kept."""
        return self.name if self.standing in ("apart", "first") else ""


ANYONE = Tenant()
PLAIN_ROOT = Root()


def salt_digest(salt: str | None) -> bytes:
    """Turns a client's `cache_salt` into 16 bytes, or into none if it sent none."""
    return hashlib.sha256(b"llmsrv salt\0" + salt.encode()).digest()[:16] if salt else b""
