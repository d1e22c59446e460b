"""The selective scan of Mamba-2."""

from dataclasses import dataclass

from llmsrv.graph.caches import StateCache
from llmsrv.graph.ops import Op, Widths, check_state
from llmsrv.graph.weights import Weight


@dataclass(frozen=True)
class MambaHeads:
    """Gives the shape of a Mamba-2 scan. A group is a run of heads that share their B and C."""

    count: int
    size: int
    groups: int
    state_size: int

    @property
    def width(self) -> int:
        return self.count * self.size

    @property
    def channels(self) -> int:
        """Gives the width of the heads' inputs, B and C side by side."""
        return self.width + 2 * self.groups * self.state_size

    @property
    def floats(self) -> int:
        return self.width * self.state_size


@dataclass(frozen=True)
class MambaScan(Op, inputs=("x", "steps"), mixes_tokens=True, reads_batch=False):
    """Updates a state of [heads, size, state size] token by token.

    For each head, with dt = softplus(steps + step_bias), the state becomes exp(rates * dt) * state + outer(dt * x, B),
    and the result is state @ C + skip * x.
    """

    x: str  # the heads' inputs, each group's B and each group's C, side by side
    steps: str  # one for each head, like the three vectors
    cache: StateCache
    heads: MambaHeads
    rates: Weight  # A
    step_bias: Weight
    skip: Weight  # D

    def __post_init__(self) -> None:
        check_state(self.cache, self.heads.floats)

    def width(self, widths: Widths) -> int:
        return self.heads.width
