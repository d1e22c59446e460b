"""Bodies that are still arriving. They share one budget, and when it runs out the one that has cost most is refused.

Refusing the newest instead would let uploads that never end shut out everyone else.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from werkzeug.exceptions import RequestEntityTooLarge, RequestTimeout

from llmsrv.system.errors import UnavailableError

SCOPE_KEY = "llmsrv.upload"
MOST_BODY_BYTES = 32 << 20
MOST_BODY_BYTES_WITH_IMAGES = 64 << 20
_REQUEST_BYTES = 32 << 10  # of its tasks, headers and buffers


class Claim:
    """What one upload or one unfinished WebSocket message holds of the budget."""

    def __init__(self, on_refusal: Callable[[], None]) -> None:
        self.tenant: str | None = None  # until its key has been checked
        self.since = 0.0
        self.on_refusal = on_refusal


class Uploads:
    def __init__(self, size: int) -> None:
        self._free = max(size, MOST_BODY_BYTES + _REQUEST_BYTES)
        self._size = self._free
        self._held: dict[Claim, int] = {}
        self.most_body_bytes = MOST_BODY_BYTES

    def allow_images(self) -> None:
        """Takes larger bodies from now on, for a model that sees."""
        self.most_body_bytes = MOST_BODY_BYTES_WITH_IMAGES
        lacking = max(self.most_body_bytes + _REQUEST_BYTES - self._size, 0)
        self._size += lacking
        self._free += lacking

    def resize(self, claim: Claim, size: int) -> None:
        """Records what a claim holds now. That may refuse it, or others."""
        if claim not in self._held:
            claim.since = time.monotonic()
        self._free += self._held.pop(claim, 0) - size
        if size:
            self._held[claim] = size
        while self._free < 0:
            costliest = self._costliest()
            self._free += self._held.pop(costliest)
            costliest.on_refusal()

    def _costliest(self) -> Claim:
        """Finds the claim with the most bytes times seconds, of the tenant that holds the most."""
        tenants: Counter[str | None] = Counter()
        for claim, size in self._held.items():
            tenants[claim.tenant] += size
        now = time.monotonic()
        return max(self._held, key=lambda claim: (tenants[claim.tenant], self._held[claim] * (now - claim.since)))


class Upload:
    """One HTTP request's body."""

    def __init__(self, uploads: Uploads, declared_bytes: int, timeout: float) -> None:
        self.claim = Claim(self._refuse)
        self.received = 0
        self.arrived = asyncio.Event()  # its last byte, whether that was kept or not
        self._uploads = uploads
        self._timeout = timeout
        self._data: bytearray | None = bytearray()  # None once it is of no more use
        self._error: Exception | None = None
        self._settled = asyncio.Event()
        if declared_bytes > uploads.most_body_bytes:
            self._refuse_as_too_large()

    def add(self, data: bytes, *, last: bool) -> None:
        self.received += len(data)
        if self._data is not None and self.received > self._uploads.most_body_bytes:
            self._refuse_as_too_large()
        if self._data is not None:
            self._data += data
            self._uploads.resize(self.claim, _REQUEST_BYTES + self.received if not last else 0)
        if last:
            self.arrived.set()
            self._settled.set()

    async def take(self) -> bytearray:
        """Waits for the whole body, which is then the caller's to account for."""
        if not self._settled.is_set():
            self.add(b"", last=False)
            try:
                async with asyncio.timeout(self._timeout):
                    await self._settled.wait()
            except TimeoutError:
                self._fail(RequestTimeout("the body did not arrive in time; send it faster, or raise --timeout"))
        if self._error:
            raise self._error
        data, self._data = self._data, None
        assert data is not None, "a body is taken once"
        return data

    def discard(self) -> None:
        self._data = None
        self._uploads.resize(self.claim, 0)

    def _refuse(self) -> None:
        self._fail(UnavailableError("too many bodies are arriving at once; try again, or raise --request-memory"))

    def _refuse_as_too_large(self) -> None:
        self._fail(RequestEntityTooLarge(f"the body is over {self._uploads.most_body_bytes >> 20} MiB; send less"))

    def _fail(self, error: Exception) -> None:
        self._error = error
        self.discard()
        self._settled.set()
