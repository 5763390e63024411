"""Chunk sizes for chunked prefill: how much of a prompt may share a step with decode rows."""

# A chunk starts at a twenty-fifth of a 4,096-token prompt. Attention makes later tokens cost
# more, so the chunk shrinks to half at that context length. Decodes then never pause for more
# than a twentieth of the time that the prompt takes.
CHUNK_TOKENS = 160
HALVING_CONTEXT_LENGTH = 4096
MIN_CHUNK_TOKENS = 32
# Nobody notices a shorter pause, so a fast device fills it rather than run small steps.
UNNOTICED_PAUSE_SECONDS = 0.05


class PrefillBudget:
    """Sizes prefill chunks, by a step's time as a fixed cost plus a cost for each prompt token.

    The fixed cost is measured on decode steps. A regression on the chunks could not find it, since
    they are sized to take equally long.
    """

    def __init__(self) -> None:
        self._fixed_seconds = 0.0
        self._tokens_per_second = 0.0  # beyond the fixed cost

    def observe(self, num_prefill_tokens: int, seconds: float) -> None:
        """Takes a finished step into the moving averages."""
        if seconds <= 0:
            return
        if not num_prefill_tokens:
            self._fixed_seconds += (seconds - self._fixed_seconds) / 4
        self._fixed_seconds = min(self._fixed_seconds, seconds)
        if num_prefill_tokens >= MIN_CHUNK_TOKENS:
            # A small difference of two times is mostly noise.
            speed = num_prefill_tokens / max(seconds - self._fixed_seconds, seconds / 4)
            self._tokens_per_second += (speed - self._tokens_per_second) / 4

    def max_tokens(self, context_length: int) -> int:
        """The most prefill tokens for one step, when `context_length` tokens precede them."""
        chunk = CHUNK_TOKENS * HALVING_CONTEXT_LENGTH // (HALVING_CONTEXT_LENGTH + context_length)
        # However slow decode steps are, a prompt gets half of the time.
        seconds = max(UNNOTICED_PAUSE_SECONDS - self._fixed_seconds, self._fixed_seconds)
        return max(MIN_CHUNK_TOKENS, chunk, int(self._tokens_per_second * seconds))
