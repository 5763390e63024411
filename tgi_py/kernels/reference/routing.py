"""The arithmetic of a mixture of experts' router."""

import math

import torch
from torch import Tensor

from tgi_py.kernels.operands import RouterParams
from tgi_py.specs.routing import Scoring


def route(logits: Tensor, router: RouterParams, k: int) -> tuple[Tensor, Tensor]:
    """Each token's experts, the best first, and their weights."""
    routing = router.routing
    scores = logits.sigmoid() if routing.scoring is Scoring.SIGMOID else logits.softmax(-1)
    keys = logits if router.selection_bias is None else scores + router.selection_bias
    if routing.groups > 1:
        groups = keys.unflatten(1, (routing.groups, -1))
        best = groups.topk(routing.group_top).values.sum(-1).topk(routing.chosen_groups).indices
        kept = torch.zeros_like(groups[..., 0], dtype=torch.bool).scatter_(1, best, True)
        keys = groups.where(kept[..., None], -math.inf).flatten(1)
    experts = keys.topk(k).indices

    weights = scores.gather(1, experts)
    if routing.scoring is Scoring.SPARSE_MIXER:
        for j in range(k):
            largest = logits.gather(1, experts[:, j, None])
            far = largest - logits > routing.margin * logits.abs().maximum(largest)
            remaining = logits.masked_fill(far, -math.inf).scatter_(1, experts[:, :j], -math.inf)
            weights[:, j] = remaining.softmax(-1).amax(-1)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + routing.eps)
    if router.expert_scales is not None:
        weights = weights * router.expert_scales[experts]
    return experts, weights * routing.scale
