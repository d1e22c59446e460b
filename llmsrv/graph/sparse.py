"""The ops of sparse attention, in which a token sees a few whole blocks of tokens, and the block that it is in.

Blocks are runs of `block` tokens, counted from the start of a sequence's cache.
"""

from dataclasses import dataclass

from llmsrv.graph.caches import AttentionCache, Rotation, StateCache
from llmsrv.graph.ops import Op, Widths, check_state


@dataclass(frozen=True)
class DelayedRope(Op, inputs=("x",), mixes_tokens=True, reads_batch=True):
    """Applies rope to one head, by the positions of the token that came `delay` before, such as the first of a block.

    Its state has the earlier tokens' positions as [delay, 3 axes], oldest first.
    """

    x: str
    cache: StateCache
    rotation: Rotation
    delay: int

    def __post_init__(self) -> None:
        check_state(self.cache, 3 * self.delay)

    def width(self, widths: Widths) -> int:
        return self.rotation.head_size


@dataclass(frozen=True)
class TopBlocks(Op, inputs=("q", "k"), mixes_tokens=True, reads_batch=False):
    """Chooses for each token the `count` best of the blocks that are whole up to it, ties by lower number.

    A block's score is the sum over the heads of relu(query . key). A row of the result has the numbers of the chosen
    blocks in rising order, and then -1 for each that is lacking.
    """

    q: str
    k: str  # the key of the block that would end with this token
    cache: AttentionCache  # a latent one, which has one head of keys and nothing else
    heads: int
    block: int
    count: int

    def __post_init__(self) -> None:
        if not self.cache.is_latent or self.cache.window or self.cache.rotation:
            raise ValueError(f"the cache {self.cache.name!r} must be latent, with no window and no rope")

    def width(self, widths: Widths) -> int:
        return self.count


@dataclass(frozen=True)
class SparseAttention(Op, inputs=("q", "k", "v", "blocks"), mixes_tokens=True, reads_batch=False):
    """Writes k and v to its cache, then attends to the blocks that a TopBlocks chose and to the unfinished one."""

    q: str
    k: str
    v: str
    blocks: str
    cache: AttentionCache
    heads: int
    scale: float
    block: int

    def __post_init__(self) -> None:
        if self.cache.window or self.cache.is_latent or self.cache.key_size != self.cache.value_size:
            raise ValueError(f"the cache {self.cache.name!r} must have keys and values of one size, and no window")

    def width(self, widths: Widths) -> int:
        return self.heads * self.cache.value_size
