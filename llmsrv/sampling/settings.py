"""The settings of the samplers."""

from dataclasses import dataclass

DEFAULT_SAMPLERS = ("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature")
ALL_SAMPLERS = (*DEFAULT_SAMPLERS, "infill", "adaptive_p")


@dataclass(frozen=True, slots=True)
class Sampling:
    """A request's sampling settings, named as on the wire. docs/sampling.md says what each does."""

    temperature: float = 0.8  # 0 or less is greedy
    top_k: int = 40  # 0 or less is all
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None  # None is random
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # -1 is every token so far
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    min_keep: int = 0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    adaptive_target: float = -1.0  # negative is off
    adaptive_decay: float = 0.9
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1  # -1 is every token so far
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    samplers: tuple[str, ...] = DEFAULT_SAMPLERS
    logit_bias: tuple[tuple[int, float], ...] = ()  # -inf bans the token

    @property
    def penalizes(self) -> bool:
        return self.repeat_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0
