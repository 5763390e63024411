"""The arithmetic of RoPE and of softmax attention, in fp32."""

import math

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.operands import AttentionParams


def cache_indices(batch: Batch, block_size: int, slots: Tensor | int, positions: Tensor) -> Tensor:
    """Each token's index in the cache, with the blocks laid end to end."""
    blocks = batch.block_table[slots, positions // block_size].long()
    return blocks * block_size + positions % block_size


def rotate(heads: Tensor, angles: Tensor, paired: bool) -> None:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    rotated = heads[..., : angles.shape[1]]
    a, b = (rotated[..., 0::2], rotated[..., 1::2]) if paired else rotated.chunk(2, dim=-1)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin


def attend_row(
    q: Tensor, kv: Tensor, positions: Tensor, last_visible: Tensor, attention: AttentionParams
) -> Tensor:
    """Attention for one row.

    kv [tokens, 2, KV heads, size] is at `positions`, and q [new tokens, heads, size] at their last.
    """
    k, v = kv.repeat_interleave(attention.heads // attention.kv_heads, dim=2).unbind(1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * attention.scale
    if attention.cap is not None:
        scores = attention.cap * (scores / attention.cap).tanh()
    own = positions[-len(q) :, None]
    distance = own - positions
    if attention.slopes is not None:
        scores = scores - attention.slopes[:, None, None] * distance
    masked = positions > last_visible[:, None]
    if window := attention.window:
        masked |= distance > (own % window if attention.chunked else window - 1)
    scores = scores.masked_fill(masked, -math.inf)
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks[:, None, None].expand(-1, len(q), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(kv)], v)
