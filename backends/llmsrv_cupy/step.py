"""One step's traffic between host and device, through a mailbox of pinned memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmsrv.backend import StepResult
from llmsrv.graph import Bytes
from llmsrv_cupy.device import Gpu, Mailbox, Pointer


class Mailboxes:
    """Lends a mailbox to each step in flight. Only a step that is larger or more overlapped than any makes one."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu = gpu
        self._size = size
        self._idle = [gpu.mailbox(size)]

    def take(self, size: int) -> Mailbox:
        if size > self._size:
            self._size = 1 << (size - 1).bit_length()
        self._idle = [mailbox for mailbox in self._idle if len(mailbox.bytes) >= size] or [
            self._gpu.mailbox(self._size)
        ]
        return self._idle.pop()

    def give_back(self, mailbox: Mailbox) -> None:
        self._idle.append(mailbox)


class Step:
    """Notes all of a step's work before queueing any, since the mailbox must be sized first."""

    def __init__(self, gpu: Gpu, mailboxes: Mailboxes) -> None:
        self._gpu = gpu
        self._mailboxes = mailboxes
        self._size = 0
        self._work: list[Callable[[Mailbox], None]] = []
        self._readers: list[Callable[[Bytes], None]] = []
        self._mailbox: Mailbox | None = None
        self.result = StepResult()

    def _reserve(self, size: int) -> slice:
        self._size += size
        return slice(self._size - size, self._size)

    def send(self, target: Pointer, values: NDArray[Any]) -> None:
        gpu, place = self._gpu, self._reserve(values.nbytes)

        def work(mailbox: Mailbox) -> None:
            mailbox.bytes[place] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
            gpu.upload(target, mailbox.bytes[place])

        self._work.append(work)

    def run(self, queue: Callable[[], None]) -> None:
        self._work.append(lambda mailbox: queue())

    def fetch(self, source: Pointer, size: int) -> slice:
        """Gives the place in the mailbox where the bytes will be."""
        gpu, place = self._gpu, self._reserve(size)
        self._work.append(lambda mailbox: gpu.download(mailbox.bytes[place], source))
        return place

    def when_done(self, read: Callable[[Bytes], None]) -> None:
        self._readers.append(read)

    def start(self) -> None:
        self._mailbox = self._mailboxes.take(self._size)
        for work in self._work:
            work(self._mailbox)
        self._work.clear()
        self._gpu.post(self._mailbox)

    def collect(self) -> StepResult:
        mailbox, self._mailbox = self._mailbox, None
        if mailbox:
            mailbox.wait()
            for read in self._readers:
                read(mailbox.bytes)
            self._mailboxes.give_back(mailbox)
        return self.result
