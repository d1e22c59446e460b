"""Makes glibc give freed memory back to the system."""

import ctypes

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "malloc_trim")
_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """Keeps glibc from giving each new thread a heap, whose last freed blocks it never releases. Call it early."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    """Makes glibc release what was freed between live allocations, which it otherwise keeps."""
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)
