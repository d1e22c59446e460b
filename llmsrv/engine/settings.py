"""The sizes and switches of one engine."""

from dataclasses import dataclass

from llmsrv.kv.cache import NO_OTHER_POOLS, OtherPools


@dataclass(frozen=True)
class EngineSettings:
    pages: int
    context_length: int  # the most tokens in one sequence; they fit the pool
    slots: int
    step_tokens: int = 512
    context_shift: bool = False
    defrag_threshold: float = 0.1  # negative is never
    most_draft_tokens: int = 16  # for one sequence in one step
    other_pools: OtherPools = NO_OTHER_POOLS
    can_shift: bool = True  # or else a shift computes the survivors again
    writes_text: bool = True
    encodes: bool = False  # the model reads each input whole, and that may fill the context
    has_rope_axes: bool = False  # a tile's rows have positions by y and x
    whole_tiles: bool = False  # a tile's rows see each other, so one step computes them all, however small steps are
    saves_slots: bool = False  # so an idle slot keeps its tiles

    @property
    def capacity(self) -> int:
        """Gives the most tokens of KV in one sequence. A decoder needs room for a token that is only sampled."""
        return self.context_length if self.encodes else self.context_length - 1
