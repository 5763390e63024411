"""The arithmetic of bidirectional attention and of pooling, in fp32."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from tgi_py.kernels.encoder import BidirectionalParams, EncoderOps, Segments


class ReferenceEncoderOps(EncoderOps):
    """The encoder ops of `ReferenceOps`."""

    def rope(self, x: Tensor, head_size: int, angles: Tensor, stride: int) -> None:
        heads = x.to(torch.float32, copy=True).unflatten(1, (-1, head_size))
        cos, sin = angles[:, None].unflatten(-1, (2, -1, stride)).unbind(2)
        a, b = heads[..., : angles.shape[1]].unflatten(-1, (-1, 2, stride)).unbind(-2)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        x.copy_(heads.flatten(1))

    def bidirectional_attend(
        self,
        qkv: Tensor,
        attention: BidirectionalParams,
        segments: Segments,
        out: Tensor,
        first: int = 0,
    ) -> None:
        for start, end in pairwise(segments.starts.tolist()):
            low, high = max(start, first), min(end, first + len(out))
            if low < high:
                queries = slice(low - start, high - start)
                attended = _attend_segment(qkv[start:end].float(), attention, queries)
                out[low - first : high - first] = attended

    def pool(self, x: Tensor, spans: Tensor, out: Tensor, maximum: bool = False) -> None:
        for row, (start, end) in enumerate(spans.tolist()):
            span = x[start:end].float()
            out[row] = 0 if start == end else span.amax(0) if maximum else span.mean(0)


def _attend_segment(qkv: Tensor, attention: BidirectionalParams, queries: slice) -> Tensor:
    heads, kv_heads = attention.heads, attention.kv_heads
    q, k, v = qkv.unflatten(1, (-1, attention.head_size)).split([heads, kv_heads, kv_heads], dim=1)
    k, v = (each.repeat_interleave(heads // kv_heads, dim=1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q[queries], k) * attention.scale
    if attention.cap is not None:
        scores = attention.cap * (scores / attention.cap).tanh()
    positions = torch.arange(len(qkv), device=qkv.device)
    distance = positions - positions[queries, None]
    if (bias := attention.distance_bias) is not None:
        reach = bias.shape[1] // 2
        scores = scores + bias[:, distance.clamp(-reach, reach) + reach]
    if attention.radius is not None:
        scores = scores.masked_fill(distance.abs() > attention.radius, -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)
