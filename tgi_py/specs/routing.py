"""How a mixture of experts turns its router's logits into chosen experts and their weights."""

from dataclasses import dataclass
from enum import IntEnum


class Scoring(IntEnum):
    """What makes a score of a logit. It is an integer so that a kernel can take it."""

    SOFTMAX = 0
    SIGMOID = 1
    # Phi-MoE's: each choice in turn takes a softmax over the remaining logits that are near it.
    SPARSE_MIXER = 2


@dataclass(frozen=True, slots=True)
class Routing:
    """A router's rule. Defaults are Mixtral's.

    Experts are ranked by their logits, or by score + selection bias if the layer has that bias.
    A chosen expert's weight is its score, without the bias.
    """

    scoring: Scoring = Scoring.SOFTMAX
    renormalize: bool = True  # the weights are divided by their sum + `eps`
    eps: float = 1e-20
    scale: float = 1.0  # then multiplies them: `routed_scaling_factor`
    # Experts form `groups` equal runs, and only those of the best `chosen_groups` can be chosen.
    groups: int = 1
    chosen_groups: int = 1
    group_top: int = 2  # a group is ranked by the sum of its best 1 or 2 experts
    margin: float = 0.0  # SPARSE_MIXER: x is near m if m - x <= margin * max(|x|, m)
