"""Running totals. Only the engine thread writes them."""

from dataclasses import dataclass


@dataclass(slots=True)
class Stats:
    prompt_tokens: int = 0  # computed, so not counting cached ones
    cached_tokens: int = 0
    prompt_seconds: float = 0.0
    generated_tokens: int = 0
    generation_seconds: float = 0.0
    steps: int = 0
    stepped_sequences: int = 0
    failed_steps: int = 0
    longest_context: int = 0
    preemptions: int = 0
    shifts: int = 0
    pages_moved: int = 0
