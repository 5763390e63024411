"""How much of a prompt may share a step with running streams."""

# A twenty-fifth of a 4,096-token prompt. Attention makes later tokens dearer, so the chunk
# shrinks to half at that depth, and the pause stays under a twentieth of the prompt's time.
CHUNK_TOKENS = 160
HALVING_DEPTH = 4096
LEAST_TOKENS = 32
# Nobody notices a shorter pause, so a fast device fills it rather than run small steps.
UNNOTICED_SECONDS = 0.05


class PrefillBudget:
    """Learns the shards' speed from their steps, and sizes the chunks of a prompt by it."""

    def __init__(self) -> None:
        self._tokens_per_second = 0.0

    def observe(self, prompt_tokens: int, seconds: float) -> None:
        if prompt_tokens >= LEAST_TOKENS and seconds > 0:
            self._tokens_per_second += (prompt_tokens / seconds - self._tokens_per_second) / 4

    def tokens(self, depth: int) -> int:
        """The most prompt tokens for one step, when they follow `depth` computed ones."""
        chunk = CHUNK_TOKENS * HALVING_DEPTH // (HALVING_DEPTH + depth)
        return max(LEAST_TOKENS, chunk, int(self._tokens_per_second * UNNOTICED_SECONDS))
