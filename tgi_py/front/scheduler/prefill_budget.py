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
    """Sizes prefill chunks, by a moving average of the shards' prefill speed."""

    def __init__(self) -> None:
        self._tokens_per_second = 0.0

    def observe(self, num_prefill_tokens: int, seconds: float) -> None:
        """Takes a finished step into the average, unless it had too little prefill to tell."""
        if num_prefill_tokens >= MIN_CHUNK_TOKENS and seconds > 0:
            self._tokens_per_second += (num_prefill_tokens / seconds - self._tokens_per_second) / 4

    def max_tokens(self, context_length: int) -> int:
        """The most prefill tokens for one step, when `context_length` tokens precede them."""
        chunk = CHUNK_TOKENS * HALVING_CONTEXT_LENGTH // (HALVING_CONTEXT_LENGTH + context_length)
        return max(MIN_CHUNK_TOKENS, chunk, int(self._tokens_per_second * UNNOTICED_PAUSE_SECONDS))
