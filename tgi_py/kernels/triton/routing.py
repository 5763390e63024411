"""MoE routing: top-k, grouping by expert and combining, with no count read on the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _route(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(logits + token * logits_stride + expert, expert < NUM_EXPERTS, other=float("-inf"))
    probs = tl.exp(x - tl.max(x))
    # NaN counts as 0, so that a padding token gets real experts too.
    remaining = tl.where(expert < NUM_EXPERTS, tl.where(probs >= 0, probs, 0.0), -1.0)
    rank = tl.full([BLOCK], K, tl.int32)
    for j in range(K):
        best = expert == tl.argmax(remaining, 0)
        rank, remaining = tl.where(best, j, rank), tl.where(best, -1.0, remaining)
    total = tl.sum(tl.where(rank < K, probs, 0.0) if RENORMALIZE else probs)
    tl.store(experts + token * K + rank, expert, rank < K)
    tl.store(weights + token * K + rank, probs / total, rank < K)


def route(logits: Tensor, renormalize: bool, experts: Tensor, weights: Tensor) -> None:
    assert experts.is_contiguous() and weights.is_contiguous()
    (tokens, num_experts), k = logits.shape, experts.shape[1]
    block = triton.next_power_of_2(num_experts)
    _route[(tokens,)](
        logits, logits.stride(0), experts, weights, num_experts, k, renormalize, block, num_warps=1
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
        hits = (tl.load(experts + first + i, first + i < pairs, other=-1) == own_expert).to(
            tl.int32
        )
        tl.store(order + end + tl.cumsum(hits, 0) - 1, first + i, hits == 1)
        end += tl.sum(hits)
    tl.store(counts + own_expert, end - start)


def group_by_expert(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Returns the indices of the flattened `experts` in order of expert, and how many each has."""
    assert experts.is_contiguous()
    order = torch.empty(experts.numel(), dtype=torch.int32, device=experts.device)
    counts = order.new_empty(num_experts)
    _group[(num_experts,)](experts, len(order), order, counts, BLOCK=_BLOCK)
    return order, counts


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
        total += row.to(tl.float32) * tl.load(weights + token * K + j)
    tl.store(out + token * out_stride + i, total, i < width)


def moe_combine(x: Tensor, weights: Tensor, out: Tensor) -> None:
    assert weights.is_contiguous()
    tokens, width = out.shape
    _moe_combine[tokens, triton.cdiv(width, _BLOCK)](
        x, x.stride(0), weights, out, out.stride(0), width, K=weights.shape[1], BLOCK=_BLOCK
    )
