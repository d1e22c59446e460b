"""Whose request is being handled, what it may take of memory, and which threads do its slow work."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from llmsrv.engine.request_memory import Account, RequestMemory
from llmsrv.engine.service.lanes import Lane
from llmsrv.kv.tenants import Tenant

INLINE_BYTES = 8 << 10  # work on a smaller body takes less time than handing it to a thread
_SMALL_BYTES, _MEDIUM_BYTES = 64 << 10, 1 << 20
# Work waits only for work of its own size. One thread for the largest also bounds the memory that they use at once.
_SMALL, _MEDIUM, _LARGE = Lane("small-work", 2, spare=2), Lane("medium-work", 2, spare=2), Lane("large-work", 1)

T = TypeVar("T")


@dataclass
class Caller:
    tenant: Tenant
    memory: RequestMemory
    account: Account
    body_bytes: int = 0
    model: object = None  # as its body gives it
    prompt_tokens: int = 0  # in all its prompts so far
    admitted_at: float = field(default_factory=time.perf_counter)
    loading_seconds: float = 0.0  # that it waited for its model, if its dialect reports that


_current: ContextVar[Caller] = ContextVar("caller")


def admit(tenant: Tenant, memory: RequestMemory) -> Caller:
    """Makes a tenant the caller of the current task, with an account that closes when the task ends."""
    admitted, task = Caller(tenant, memory, Account(memory, tenant.name)), asyncio.current_task()
    assert task
    task.add_done_callback(lambda _: admitted.account.close())
    _current.set(admitted)
    return admitted


def caller() -> Caller:
    """Gives the caller, in a view or in work that it has handed to a thread."""
    return _current.get()


@contextmanager
def borrowing(size: int, purpose: str, hint: str) -> Iterator[None]:
    """Charges the caller for memory that is free again when the block ends."""
    account = caller().account
    account.charge(size, purpose, hint)
    try:
        yield
    finally:
        account.refund(size)


async def off_loop(work: Callable[[], T], *, size: int | None = None, slow: bool = False) -> T:
    """Does work that grows with `size` bytes, by default the body's. `slow` work may take long at any size."""
    if slow or (caller().body_bytes if size is None else size) > INLINE_BYTES:
        return await in_worker(work, size=size, slow=slow)
    return work()


async def in_worker(work: Callable[[], T], *, size: int | None = None, slow: bool = False) -> T:
    """Does the same on a thread, however small it is."""
    size = caller().body_bytes if size is None else size
    lane = _LARGE if size > _MEDIUM_BYTES else _MEDIUM if slow or size > _SMALL_BYTES else _SMALL
    return await lane.run(caller().tenant.name, work)
