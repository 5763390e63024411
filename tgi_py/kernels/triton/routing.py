"""MoE routing: top-k, grouping by expert and combining, with no count read on the host."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.operands import RouterParams
from tgi_py.kernels.triton.tiles import UNGROUPED_TOKENS

_BLOCK = 1024


@dataclass(frozen=True, slots=True)
class ExpertGroups:
    """Each token's experts and, for more than `UNGROUPED_TOKENS`, their rows grouped by expert."""

    experts: Tensor  # [tokens, k]
    order: Tensor | None = None  # [tokens * k]: the indices of those, in order of expert
    counts: Tensor | None = None  # [all experts]: how many rows each has


@triton.jit
def _keep_best_groups(
    keys: tl.tensor,
    group: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    CHOSEN: tl.constexpr,
    TOP: tl.constexpr,
) -> tl.tensor:
    """`keys`, with -inf for each expert whose `group` is not among the best."""
    expert = tl.arange(0, keys.shape[0])
    group_keys = tl.full(keys.shape, float("-inf"), tl.float32)  # each expert has its group's
    for g in range(GROUPS):
        own = tl.where(group == g, keys, float("-inf"))
        total, best = tl.max(own, 0, return_indices=True)
        if TOP == 2:
            total += tl.max(tl.where(expert == best, float("-inf"), own))
        group_keys = tl.where(group == g, total, group_keys)
    for _ in range(CHOSEN):
        group_keys = tl.where(group == tl.argmax(group_keys, 0) // SIZE, float("-inf"), group_keys)
    return tl.where(group_keys == float("-inf"), keys, float("-inf"))


@triton.jit
def _route(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    selection_bias: tl.tensor,
    expert_scales: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    margin: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    K: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    GROUP_TOP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    real = expert < NUM_EXPERTS
    keys = tl.load(logits + token * logits_stride + expert, real, other=float("-inf"))
    if SCORING == "SIGMOID":
        scores = tl.sigmoid(keys)
    else:
        scores = tl.exp(keys - tl.max(keys))
        scores /= tl.sum(scores)
    if selection_bias is not None:
        keys = scores + tl.load(selection_bias + expert, real, other=0)
    # NaN counts as very low, so that a padding token gets real experts too.
    keys = tl.where(real, tl.where(keys > -1e30, keys, -1e30), float("-inf"))
    if GROUPS > 1:
        SIZE: tl.constexpr = NUM_EXPERTS // GROUPS
        keys = _keep_best_groups(keys, expert // SIZE, GROUPS, SIZE, CHOSEN_GROUPS, GROUP_TOP)

    rank = tl.full([BLOCK], K, tl.int32)
    for j in range(K):
        best = tl.argmax(tl.where(rank < K, float("-inf"), keys), 0)
        rank = tl.where(expert == best, j, rank)
    if SCORING == "SPARSE_MIXER":
        for j in range(K):
            left = tl.where(rank < j, float("-inf"), keys)
            largest = tl.max(left)
            near = largest - left <= margin * tl.maximum(-left, largest)
            total = tl.sum(tl.where(near, tl.exp(left - largest), 0.0))
            scores = tl.where(rank == j, 1 / total, scores)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(rank < K, scores, 0.0)) + eps
    if expert_scales is not None:
        scores *= tl.load(expert_scales + expert, real, other=0)
    tl.store(experts + token * K + rank, expert, rank < K)
    tl.store(weights + token * K + rank, scores * scale, rank < K)


def route(logits: Tensor, router: RouterParams, experts: Tensor, weights: Tensor) -> None:
    assert experts.is_contiguous() and weights.is_contiguous()
    (tokens, num_experts), routing = logits.shape, router.routing
    _route[(tokens,)](
        logits,
        logits.stride(0),
        router.selection_bias,
        router.expert_scales,
        experts,
        weights,
        float(routing.eps),
        float(routing.scale),
        float(routing.margin),
        NUM_EXPERTS=num_experts,
        K=experts.shape[1],
        SCORING=routing.scoring.name,
        RENORMALIZE=routing.renormalize,
        GROUPS=routing.groups,
        CHOSEN_GROUPS=routing.chosen_groups,
        GROUP_TOP=routing.group_top,
        BLOCK=triton.next_power_of_2(num_experts),
        num_warps=1,
    )


@triton.jit(do_not_specialize=["pairs"])
def _group(
    experts: tl.tensor, pairs: tl.tensor, order: tl.tensor, counts: tl.tensor, BLOCK: tl.constexpr
) -> None:
    own_expert, i = tl.program_id(0), tl.arange(0, BLOCK)
    start = tl.zeros([], tl.int32)
    for first in range(0, pairs, BLOCK):
        expert = tl.load(experts + first + i, first + i < pairs, other=own_expert)
        start += tl.sum((expert < own_expert).to(tl.int32))
    end = start
    for first in range(0, pairs, BLOCK):
        expert = tl.load(experts + first + i, first + i < pairs, other=-1)
        hits = (expert == own_expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(hits, 0) - 1, first + i, hits == 1)
        end += tl.sum(hits)
    tl.store(counts + own_expert, end - start)


def group_by_expert(experts: Tensor, num_experts: int) -> ExpertGroups:
    assert experts.is_contiguous()
    if len(experts) <= UNGROUPED_TOKENS:
        return ExpertGroups(experts)
    order = torch.empty(experts.numel(), dtype=torch.int32, device=experts.device)
    counts = order.new_empty(num_experts)
    _group[(num_experts,)](experts, len(order), order, counts, BLOCK=_BLOCK)
    return ExpertGroups(experts, order, counts)


@triton.jit
def _moe_combine(
    x: tl.tensor,
    x_stride: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for j in tl.static_range(K):
        row = tl.load(x + (token * K + j) * x_stride + i, i < width, other=0)
        total += row.to(tl.float32) * (1.0 if weights is None else tl.load(weights + token * K + j))
    tl.store(out + token * out_stride + i, total, i < width)


def moe_combine(x: Tensor, weights: Tensor | None, out: Tensor) -> None:
    assert weights is None or weights.is_contiguous()
    tokens, width = out.shape
    _moe_combine[tokens, triton.cdiv(width, _BLOCK)](
        x, x.stride(0), weights, out, out.stride(0), width, K=len(x) // tokens, BLOCK=_BLOCK
    )
