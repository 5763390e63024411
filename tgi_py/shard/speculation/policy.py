"""When a step has compute to spare for draft tokens, and how likely they must be to be run."""

from dataclasses import dataclass

from tgi_py.shard.request_state import PlannedRow

# A step of more tokens than this has no compute to spare.
MAX_DRAFTING_TOKENS = 32
_MIN_ACCEPTANCE = 0.3


def break_even_acceptance(num_tokens: int, ridge_tokens: int) -> float:
    """The acceptance probability at which one more draft speeds up a step of `num_tokens`.

    By the roofline model, a step's time is proportional to `ridge_tokens + num_tokens`.
    """
    return max(_MIN_ACCEPTANCE, num_tokens / (ridge_tokens + num_tokens))


@dataclass(frozen=True, slots=True)
class DraftPolicy:
    """Decides, step by step, which of the proposers' drafts are worth verifying."""

    max_drafts: int  # per row; 0 turns speculation off
    ridge_tokens: int  # the step size whose arithmetic takes as long as reading the weights

    def min_acceptance(self, planned: list[PlannedRow]) -> float | None:
        """The acceptance probability that a draft needs in this step, or None for no drafts."""
        if not self.max_drafts:
            return None
        num_tokens = sum(
            min(max_tokens, request.length - request.num_computed_tokens)
            for request, max_tokens in planned
        )
        if num_tokens > MAX_DRAFTING_TOKENS:
            return None
        return break_even_acceptance(num_tokens, self.ridge_tokens)
