"""How keys and values are encoded in the cache."""

from dataclasses import dataclass
from typing import Literal

import gguf

from llmsrv.graph.caches import AttentionCache, CacheKind, EntryCache
from llmsrv.graph.graph import Graph
from llmsrv.system.errors import BackendError

KvType = Literal["f32", "f16", "q8_0"]


@dataclass(frozen=True)
class KvFormat:
    keys: KvType = "f16"
    values: KvType = "f16"

    def cell_bytes(self, graph: Graph, kind: CacheKind = CacheKind.FULL) -> int:
        """Gives the size of one cell in the neutral layout."""
        if kind is CacheKind.STATE:
            return 4 * sum(cache.floats for cache in graph.recurrent)
        caches = [cache for cache in graph.caches if cache.kind is kind]
        stores_no_values = caches and all(cache.is_latent for cache in caches)
        if stores_no_values and self.values not in (self.keys, KvFormat.values):
            raise BackendError(
                f"this model's values are a part of its keys, so -ctv {self.values} needs -ctk {self.values} too"
            )
        slices = sum(self.slice_bytes(cache) for cache in graph.entry_caches if cache.kind is kind)
        return slices + sum(cache.kv_heads * self._bytes_of_a_head(cache) for cache in caches)

    def slice_bytes(self, cache: EntryCache) -> int:
        """Gives the part of an entry that one cell holds."""
        if self.values not in (self.keys, KvFormat.values):
            raise BackendError(f"this model's values are its keys, so -ctv {self.values} needs -ctk {self.values} too")
        return -(-_head_bytes(self.keys, cache.size) // cache.ratio)

    def sizes(self, graph: Graph) -> tuple[int, ...]:
        """Gives `cell_bytes` for each kind."""
        return tuple(self.cell_bytes(graph, kind) for kind in CacheKind)

    def _bytes_of_a_head(self, cache: AttentionCache) -> int:
        if not cache.is_latent:
            return _head_bytes(self.keys, cache.key_size) + _head_bytes(self.values, cache.value_size)
        _head_bytes(self.keys, cache.value_size)  # for its refusal, since a value must start at a block
        return _head_bytes(self.keys, cache.key_size)


def _head_bytes(encoding: KvType, size: int) -> int:
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[encoding.upper()]]
    if size % block:
        raise BackendError(
            f"a {encoding} KV cache needs heads whose size is a multiple of {block}, "
            f"but this model's is {size}; use f16"
        )
    return int(size // block * block_bytes)
