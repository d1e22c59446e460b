"""Makes the certificates of a cluster's links, so that its user has only the token to look after."""

import ctypes
import ipaddress
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache

from llmsrv.backend import BackendError
from llmsrv.system.extras import install_command

try:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
except ImportError:
    raise BackendError(f"a cluster needs Ray and cryptography; run `{install_command('cluster')}`") from None

SALT_BYTES = 16

_MFD_CLOEXEC = 1
# Machines' clocks need not agree. No authority is trusted for longer than its front runs.
_VALID_FROM, _VALID_UNTIL = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
_AUTHORITY_NAME = x509.Name.from_rfc4514_string("CN=llmsrv cluster")
_HOLDER_NAME = x509.Name.from_rfc4514_string("CN=llmsrv")
_CURVE = ec.SECP256R1()


@dataclass(frozen=True)
class Credentials:
    """One end of a link shows these, as PEM."""

    certificate: str
    key: str = field(repr=False)
    authority: str  # the certificate of the authority that signed it


class Authority:
    """Signs certificates with a key that stays in this process's memory. By default that is a new random one."""

    def __init__(self, key: ec.EllipticCurvePrivateKey | None = None) -> None:
        self._key = key or ec.generate_private_key(_CURVE)
        self._certificate = self._sign(_AUTHORITY_NAME, self._key.public_key(), x509.BasicConstraints(True, 0))

    def issue(self, address: str = "127.0.0.1") -> Credentials:
        """Makes a key and its certificate for the machine at this address, which Ray checks."""
        key = ec.generate_private_key(_CURVE)
        addresses = (x509.IPAddress(ipaddress.ip_address(each)) for each in (address, "127.0.0.1", "::1"))
        names = x509.SubjectAlternativeName([*addresses, x509.DNSName("localhost")])
        text = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return Credentials(self._sign(_HOLDER_NAME, key.public_key(), names), text.decode(), self._certificate)

    def _sign(self, name: x509.Name, key: ec.EllipticCurvePublicKey, extension: x509.ExtensionType) -> str:
        certificate = (
            x509.CertificateBuilder()
            .issuer_name(_AUTHORITY_NAME)
            .subject_name(name)
            .public_key(key)
            .serial_number(x509.random_serial_number())
            .not_valid_before(_VALID_FROM)
            .not_valid_after(_VALID_UNTIL)
            .add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return certificate.public_bytes(serialization.Encoding.PEM).decode()


@lru_cache(maxsize=1)  # a refused worker tries again every second
def token_authority(token: str, salt: bytes) -> Authority:
    """Derives the authority that every holder of the token shares.

    Whoever connects to the front sees a certificate, and can test guesses against it. So each guess costs a run of
    Argon2id with the 64 MiB setting of RFC 9106, and the salt is new for each start of the front.
    """
    # Any number of 31 bytes is below the order of the curve.
    seed = Argon2id(salt=salt, length=31, iterations=3, lanes=4, memory_cost=64 << 10).derive(token.encode())
    return Authority(ec.derive_private_key(1 + int.from_bytes(seed), _CURVE))


@contextmanager
def private_file(text: str) -> Iterator[str]:
    """Gives a path at which only this user can read the text, since OpenSSL and Ray take keys only from files.

    On Linux it is a file in memory, which goes with this process however that ends.
    """
    if sys.platform == "linux":
        with os.fdopen(_create_memory_file(), "w") as memory:
            os.fchmod(memory.fileno(), 0o600)
            print(text, file=memory, flush=True)
            yield f"/proc/{os.getpid()}/fd/{memory.fileno()}"
    else:
        with tempfile.NamedTemporaryFile("w", prefix="llmsrv-") as file:
            print(text, file=file, flush=True)
            yield file.name


def _create_memory_file() -> int:
    """Calls libc itself, since a Python that was built for an old glibc, as conda's is, has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"llmsrv", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
