"""Checks of bidirectional attention, its RoPE and pooling. Each takes its op's traced arguments."""

import math
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from tgi_py.kernels.encoder import BidirectionalParams, Segments
from tgi_py.models.self_check.attention import random_angles, score_stds
from tgi_py.models.self_check.harness import SUM_EPSILONS, Harness, Pair

_LENGTHS = (3, 0, 150, 1, 41)  # the longest crosses tiles of queries, and of keys
_MAX_RADIUS = 70  # a wider window is cut to this; the compiled code is the same
_PART = range(20, 170)


def rope(harness: Harness, x: Tensor, head_size: int, angles: Tensor, stride: int) -> None:
    (rotated,) = harness.buffers(3, x)
    harness.run("rope", rotated, head_size, random_angles(harness, 3, angles), stride)
    harness.expect(rotated)


def bidirectional_attend(
    harness: Harness,
    qkv: Tensor,
    attention: BidirectionalParams,
    segments: Segments,
    out: Tensor,
    first: int = 0,
) -> None:
    """Checks all of a few segments, with a padding token of NaN, and then a part of them."""
    tokens, heads, size = sum(_LENGTHS), attention.heads, attention.head_size
    inputs, outputs = harness.buffers(tokens + 1, qkv, out)
    values = inputs.host.clone()
    spread = score_stds(harness, tokens + 1, heads) / (attention.scale * math.sqrt(size))
    values[:, : heads * size] *= spread.expand(-1, -1, size).flatten(1)
    values[tokens] = math.nan
    harness.fill(inputs, values)
    bias = attention.distance_bias
    params = replace(
        attention,
        radius=attention.radius and min(attention.radius, _MAX_RADIUS),
        distance_bias=None if bias is None else harness.noise(*bias.shape),
    )
    starts = torch.tensor([0, *accumulate(_LENGTHS)], dtype=torch.int32)
    operands = harness.pair_fields(params), harness.pair_fields(Segments(starts, max(_LENGTHS)))
    for part in (range(tokens), _PART):
        computed = Pair(*(side[: len(part)] for side in outputs))
        harness.run("bidirectional_attend", inputs, *operands, computed, part.start)
        harness.expect(computed, f"the tokens from {part.start}", SUM_EPSILONS)


def pool(harness: Harness, x: Tensor, spans: Tensor, out: Tensor, maximum: bool = False) -> None:
    bounds = harness.pair(torch.tensor([[0, 1], [1, 40], [7, 7]], dtype=spans.dtype))
    (hidden,), (pooled,) = harness.buffers(40, x), harness.buffers(3, out)
    harness.run("pool", hidden, bounds, pooled, maximum)
    harness.expect(pooled)
