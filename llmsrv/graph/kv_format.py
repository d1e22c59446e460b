"""How keys and values are encoded in the cache."""

from dataclasses import dataclass
from typing import Literal

import gguf

from llmsrv.graph.ops import CacheKind, Graph
from llmsrv.system.errors import BackendError

KvType = Literal["f32", "f16", "q8_0"]


@dataclass(frozen=True)
class KvFormat:
    keys: KvType = "f16"
    values: KvType = "f16"

    def cell_bytes(self, graph: Graph, kind: CacheKind = CacheKind.FULL) -> int:
        """The size of one cell in the neutral layout."""
        if kind is CacheKind.STATE:
            return 4 * sum(cache.floats for cache in graph.recurrent)
        total = 0
        for encoding in (self.keys, self.values):
            block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[encoding.upper()]]
            for cache in (each for each in graph.caches if each.kind is kind):
                if cache.head_size % block:
                    raise BackendError(
                        f"a {encoding} KV cache needs heads whose size is a multiple of {block}, "
                        f"but this model's is {cache.head_size}; use f16"
                    )
                total += cache.kv_heads * cache.head_size // block * block_bytes
        return total

    def sizes(self, graph: Graph) -> tuple[int, ...]:
        """`cell_bytes` for each kind."""
        return tuple(self.cell_bytes(graph, kind) for kind in CacheKind)
