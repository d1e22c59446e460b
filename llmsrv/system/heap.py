"""Makes glibc give freed memory back to the system."""

import ctypes

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "malloc_trim")
_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """glibc gives each new thread a heap, and never releases the last blocks that were freed there. Call it early."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    """glibc keeps what was freed between live allocations, unless it is asked."""
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)
