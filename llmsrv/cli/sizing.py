"""Chooses the size of the KV pool, and refuses what will not fit."""

from llmsrv.errors import StartupError
from llmsrv.graph import PAGE_TOKENS
from llmsrv.kv.cache import pages_for

USUAL_SLOTS = 64
_WORKING_BYTES = 64 << 20  # activations and requests
_USUAL_POOL_BYTES = 4 << 30  # idle pages stay cached, so a busy server comes to fill its pool
_LEAST_TOKENS = 512


def size_text(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def pool_pages(*, asked: int, context: int, slots: int, cell_bytes: int, weight_bytes: int, free_bytes: int) -> int:
    """`asked` is in tokens. If it is 0, the pool takes at most half of the memory that the weights leave."""
    room = (free_bytes - weight_bytes - _WORKING_BYTES) // cell_bytes
    least = min(_LEAST_TOKENS, context, asked or context)
    if room < least:
        needed = weight_bytes + _WORKING_BYTES + least * cell_bytes
        raise StartupError(
            f"the model needs {size_text(needed)} of memory and {size_text(free_bytes)} is free; "
            "use a smaller model or quantization, or close other programs"
        )
    if asked > room:
        raise StartupError(
            f"-c {asked} needs {size_text(asked * cell_bytes)} of memory and the model leaves "
            f"{size_text(room * cell_bytes)}; use -c {room - room % PAGE_TOKENS} or less, or -ctk q8_0 -ctv q8_0"
        )
    wanted = min(slots * context, max(context, _USUAL_POOL_BYTES // cell_bytes))
    return pages_for(asked or max(least, min(wanted, room // 2)))
