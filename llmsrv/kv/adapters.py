"""The LoRA adapters that a sequence's KV is computed with."""

import struct
from typing import NamedTuple

MOST_ADAPTERS = 128
MOST_SCALE = 100  # in either direction
PACKED = struct.Struct("<16sf")  # a digest and a scale


class Applied(NamedTuple):
    """Names one adapter of a request. Several are kept sorted, which is the order in which their products are added."""

    digest: bytes  # of its tensors, which names it in files
    number: int  # its id on this server
    scale: float  # never 0


def packed_adapters(adapters: tuple[Applied, ...]) -> bytes:
    """Gives what stored KV depends on, which is not the ids."""
    return b"".join(PACKED.pack(each.digest, each.scale) for each in adapters)
