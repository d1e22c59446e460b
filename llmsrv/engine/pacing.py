"""How many prompt tokens to mix into a step, so that streams in progress do not stutter."""

_SLOWDOWN = 3.5  # a mixed step may take this many times as long as one that only decodes
_LEAST_TOKENS = 16  # below this, reading the weights is most of the step anyway


class Pacer:
    """Goes by the clock, since the right size depends on model, device and context. Results never depend on it."""

    def __init__(self) -> None:
        self._decode_seconds = 0.0
        self._tokens = 4.0 * _LEAST_TOKENS

    def allowance(self, streams: int) -> int:
        return max(_LEAST_TOKENS, 2 * streams, round(self._tokens))

    def observe(self, streams: int, prompt_tokens: int, seconds: float) -> None:
        if not prompt_tokens:
            self._decode_seconds += (seconds - self._decode_seconds) * (0.2 if self._decode_seconds else 1)
        elif streams and self._decode_seconds and prompt_tokens >= _LEAST_TOKENS:
            self._tokens = (self._tokens + prompt_tokens * _SLOWDOWN * self._decode_seconds / seconds) / 2
