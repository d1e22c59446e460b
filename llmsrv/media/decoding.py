"""Turns an image's file into tiles, in a helper process, and remembers the result for a client that sends it again.

A tile holds only its file. Pixels are kept in one cache of a fixed size, and are decoded again if a tower needs them
after they have left it. Usually none does, since their KV is cached.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from llmsrv.media.header import Header, damaged
from llmsrv.media.limits import LARGE_PIXELS, ImageError
from llmsrv.media.processor import ImageProcessor, Plan
from llmsrv.media.tile import Image, Pixels, Tile, digest_of, ready, token_count
from llmsrv.system.errors import RequestError
from llmsrv.system.helper_pool import HelperPool, OverLimitError

MOST_AT_ONCE = 3
_MOST_SECONDS = 20.0
_MOST_BYTES = 1 << 30
_KEPT_PIXEL_BYTES = 128 << 20
_KEPT_OUTCOMES = 8192

T = TypeVar("T")


class _Decoded(NamedTuple):
    plan: Plan
    digests: list[bytes]


class _Recent(Generic[T]):
    """Keeps the values that were used last, up to a total size. Any thread may use it."""

    def __init__(self, most: int) -> None:
        self._free = most
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: T, size: int = 1) -> None:
        with self._lock:
            if key in self._entries:
                return
            self._entries[key] = value, size
            self._free -= size
            while self._free < 0 and len(self._entries) > 1:
                _, (_, freed) = self._entries.popitem(last=False)
                self._free += freed


_HELPERS = HelperPool("decode an image", most=MOST_AT_ONCE, most_idle=1)
_ONE_LARGE = threading.Lock()
# With one thread, the tiles of an image find the pixels that the first of them had decoded.
_AGAIN = ThreadPoolExecutor(1, "images-again")
_OUTCOMES: _Recent[_Decoded | str] = _Recent(_KEPT_OUTCOMES)  # a text says why the image cannot be read
_PIXELS: _Recent[list[Pixels]] = _Recent(_KEPT_PIXEL_BYTES)


class ImageFile:
    """The bytes of an image whose header has passed the limits. Make it and decode it off the event loop."""

    def __init__(self, data: bytes, header: Header, processor: ImageProcessor, owner: Hashable) -> None:
        """Makes a file that shares nothing with those of another `owner`, so that no timing tells what they sent."""
        self.data = data
        self.header = header
        self._processor = processor
        self._key = owner, processor, hashlib.sha256(data).digest()

    @property
    def least_tokens(self) -> int:
        return self._processor.grid_tokens(self._processor.plan(self.header.size))

    def recall(self) -> Image | None:
        """Does at once what `decode` did for the same bytes, or gives None if they are new."""
        outcome = _OUTCOMES.get(self._key)
        return None if outcome is None else self._image(outcome)

    def decode(self) -> Image:
        """Gives the image, or raises ImageError."""
        outcome: _Decoded | str
        try:
            plan, pixels = self._run_helper()
            outcome = _Decoded(plan, list(map(digest_of, pixels)))
        except ImageError as error:
            outcome = str(error)
        _OUTCOMES.put(self._key, outcome)
        return self._image(outcome)

    def _image(self, outcome: _Decoded | str) -> Image:
        if isinstance(outcome, str):
            raise ImageError(outcome)
        side, tiles = self._processor.token_side, []
        share = len(self.data) // len(outcome.digests)
        for place, (width, height) in enumerate(outcome.plan.tile_sizes):
            rows, columns = height // side, width // side
            tokens = token_count(rows, columns, row_breaks=self._processor.row_breaks)
            pixels_of = partial(self._future_pixels, place)
            tiles.append(Tile(outcome.digests[place], height, width, rows, columns, tokens, pixels_of, share))
        return Image(tiles, self._processor.frame(outcome.plan))

    def _future_pixels(self, place: int) -> Future[Pixels]:
        if kept := _PIXELS.get(self._key):
            return ready(kept[place])
        return _AGAIN.submit(self._pixels, place)

    def _pixels(self, place: int) -> Pixels:
        try:
            return (_PIXELS.get(self._key) or self._run_helper()[1])[place]
        except ImageError as error:
            raise RequestError(f"an image of the prompt {error}") from None

    def _run_helper(self) -> tuple[Plan, list[Pixels]]:
        job = "llmsrv.media.decode_job:decode", self.data, self.header, self._processor
        try:
            with _ONE_LARGE if self.header.pixels > LARGE_PIXELS else nullcontext():
                result, _ = _HELPERS.run(*job, seconds=_MOST_SECONDS, most_bytes=_MOST_BYTES)
        except OverLimitError as error:
            raise ImageError(f"could not be decoded ({error}); scale it down, or save it again") from None
        if result is None:
            raise damaged(self.header.format)
        plan, tiles = result
        pixels = [
            np.frombuffer(tile, np.uint8).reshape(height, width, 3)
            for tile, (width, height) in zip(tiles, plan.tile_sizes, strict=True)
        ]
        _PIXELS.put(self._key, pixels, sum(map(len, tiles)))
        return plan, pixels
