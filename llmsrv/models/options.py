"""What the flags can change about how a model is built."""

from dataclasses import dataclass
from typing import Literal

from llmsrv.formats.overrides import Override


@dataclass(frozen=True)
class RopeFlags:
    """Holds the rope flags, under llama-server's names. 0 and negative numbers leave the file's own setting."""

    rope_scaling: Literal["none", "linear", "yarn"] | None = None
    rope_scale: float = 0
    rope_freq_base: float = 0
    yarn_orig_ctx: int = 0
    yarn_ext_factor: float = -1
    yarn_attn_factor: float = -1
    yarn_beta_fast: float = -1
    yarn_beta_slow: float = -1


@dataclass(frozen=True)
class LoadOptions:
    rope: RopeFlags = RopeFlags()
    context: int = 0  # the most tokens that a sequence will have, or 0 for as many as the model takes
    quantize: Literal["q8_0", "q4_0"] | None = None
    overrides: tuple[Override, ...] = ()  # of a GGUF file's metadata; the last one of a key holds
    is_draft: bool = False  # the overrides are another model's, so this one need not read them
