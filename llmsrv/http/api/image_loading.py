"""Turns a request's attachments into images. All are read and held to the limits before the first is decoded."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial

from llmsrv.engine.service.lanes import Lane
from llmsrv.http.api.attachments import Attachment
from llmsrv.http.caller import caller, in_worker, off_loop
from llmsrv.http.current_model import switches
from llmsrv.kv.tenants import Root
from llmsrv.media.decoding import MOST_AT_ONCE, ImageFile
from llmsrv.media.header import read_header
from llmsrv.media.inline import inline_bytes
from llmsrv.media.limits import MOST_IMAGES, MOST_TOTAL_BYTES, MOST_TOTAL_PIXELS, ImageError, check_total
from llmsrv.media.processor import ImageProcessor
from llmsrv.media.sources import kind_of
from llmsrv.media.tile import Image
from llmsrv.system.errors import PromptTooLongError, RequestError

log = logging.getLogger(__name__)

_DECODING = Lane("image-work", MOST_AT_ONCE - 1, spare=1)
_FETCH_SECONDS, _ALL_FETCH_SECONDS = 10.0, 30.0
_MOST_CONTEXTS = 4  # that images may fill and still be decoded, so that a refusal has the true count
_USUAL_DETAILS = (None, "auto", "high", "original")


@lru_cache(maxsize=4096)
def _log_once(_owner: Root, where: str, reason: str) -> None:
    """Says why the model reads a placeholder, but not again each time that a client sends its history."""
    log.warning("the model reads a placeholder, since `%s` %s", where, reason)


class ImageLoader:
    """Loads the images of one request, on the event loop. `root` is whose they are."""

    def __init__(self, processor: ImageProcessor, root: Root) -> None:
        self._processor, self._root = processor, root
        self._sources = switches().media_sources
        self._fetches_end = time.monotonic() + _ALL_FETCH_SECONDS
        self._bytes = self._pixels = 0

    async def load(
        self,
        required: Mapping[int, Attachment],
        optional: Mapping[int, Attachment],
        context_length: int | None,
        prompts: int = 1,
    ) -> dict[int, Image]:
        """Gives the images by their numbers, without the optional ones that cannot be read.

        With a `context_length`, images that alone would fill it several times for each of the `prompts` are refused.
        """
        attachments = {**required, **optional}
        check_total(len(attachments), MOST_IMAGES, "images")
        unread: dict[str, int] = {}  # the last image for each reason

        @contextmanager
        def named(number: int) -> Iterator[None]:
            try:
                yield
            except ImageError as error:
                if number in required:
                    raise RequestError(f"`{attachments[number].where}` {error}") from None
                unread[str(error)] = number

        files: dict[int, ImageFile] = {}
        for number, attachment in attachments.items():
            with named(number):
                files[number] = await self._open(attachment)
        tokens = sum(file.least_tokens for file in files.values()) // prompts
        if context_length and tokens >= _MOST_CONTEXTS * context_length:
            raise PromptTooLongError(tokens, context_length, at_least=True)
        images: dict[int, Image] = {}
        for number, file in files.items():
            with named(number):
                images[number] = file.recall() or await _DECODING.run(caller().tenant.name, file.decode)
        for reason, number in unread.items():
            _log_once(self._root, attachments[number].where, reason)
        return images

    async def _open(self, attachment: Attachment) -> ImageFile:
        if attachment.medium != "image":
            raise ImageError(f"is {attachment.medium}, and llmsrv takes only text and images; leave it out")
        if not attachment.url:
            raise ImageError("has no URL and no data, and llmsrv stores no files; send the image as a data: URL")
        processor = self._processor_for(attachment.detail)
        data = await self._read(attachment.url)
        file = await off_loop(lambda: ImageFile(data, read_header(data), processor, self._root), size=len(data))
        self._pixels += file.header.pixels
        check_total(self._pixels, MOST_TOTAL_PIXELS, "pixels in its images")
        return file

    def _processor_for(self, detail: object) -> ImageProcessor:
        if detail in _USUAL_DETAILS:
            return self._processor
        if detail == "low":
            return self._processor.with_low_detail()
        raise ImageError("has an unknown `detail`; use low, high, original or auto")

    async def _read(self, url: str) -> bytes:
        kind = kind_of(url)
        if kind == "inline":
            self._count_bytes(len(url) * 3 // 4)
            return await off_loop(partial(inline_bytes, url), size=len(url))
        if kind == "web":
            seconds = min(_FETCH_SECONDS, self._fetches_end - time.monotonic())
            return await self._sources.fetch(url, self._count_bytes, seconds)
        data = await in_worker(partial(self._sources.read, url), size=0, slow=True)
        self._count_bytes(len(data))
        return data

    def _count_bytes(self, size: int) -> None:
        self._bytes += size
        check_total(self._bytes, MOST_TOTAL_BYTES, "bytes of images")
        caller().account.charge(size, "its images", "send fewer or smaller ones")
