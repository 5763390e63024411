"""Bidirectional attention over ragged segments, RoPE in place, and pooling."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from tgi_py.kernels.encoder import BidirectionalParams, Segments

SMALL = BidirectionalParams(heads=2, kv_heads=1, head_size=32, scale=0.2)
RAGGED = [1, 0, 70, 9, 33]


def attend(lengths, attention=SMALL, reach=None, part=None, scale=1.0):
    """Two padding tokens of NaN follow the segments. `part` is the range of tokens computed."""

    def case(ops, rig):
        tokens, size, heads = sum(lengths), attention.head_size, attention.heads
        qkv = rig.random(tokens + 2, (heads + 2 * attention.kv_heads) * size, scale=scale)
        qkv[tokens:] = torch.nan
        params = attention
        if reach:
            params = replace(attention, distance_bias=rig.put(rig.host(heads, 2 * reach + 1)))
        segments = Segments(rig.ints([0, *accumulate([*lengths, 0])]), max(lengths))
        first, end = part or (0, tokens + 2)
        out = rig.empty(end - first, heads * size)
        ops.bidirectional_attend(qkv, params, segments, out, first)
        return [out[: min(end, tokens) - first]]

    return case


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"),
    [(2, 2, 32), (4, 2, 64), (1, 1, 72), (2, 1, 80), (3, 3, 26), (3, 1, 256)],
)
def test_heads_and_their_sizes(conforms, heads, kv_heads, size):
    conforms(attend(RAGGED, BidirectionalParams(heads, kv_heads, size, size**-0.5)))


@pytest.mark.parametrize("lengths", [[130, 3], [64, 256, 257], [600]])
def test_segments_of_several_tiles(conforms, lengths):
    conforms(attend(lengths, replace(SMALL, heads=1)))


@pytest.mark.parametrize("radius", [3, 0, 31, 64, 1000])
def test_a_window_on_both_sides(conforms, radius):
    conforms(attend([5, 200], replace(SMALL, heads=1, radius=radius)))


@pytest.mark.parametrize("radius", [None, 20])
def test_a_bias_by_distance_and_a_soft_cap(conforms, radius):
    conforms(attend(RAGGED, replace(SMALL, cap=2.0, radius=radius), reach=12))


@pytest.mark.parametrize("part", [(30, 100), (0, 1), (75, 78), (100, 400)])
def test_a_part_of_the_tokens(conforms, part):
    conforms(attend([*RAGGED, 290], replace(SMALL, heads=1, radius=50), reach=5, part=part))


def test_scores_too_large_to_exponentiate(conforms):
    conforms(attend([70], scale=6.0), cpu_tolerance=2e-4)


@pytest.mark.parametrize(
    ("heads", "size", "pairs", "stride"),
    [(3, 64, 32, 32), (20, 80, 40, 40), (2, 72, 36, 18), (2, 32, 6, 6), (1, 16, 8, 1)],
)
def test_rope(conforms, heads, size, pairs, stride):
    def case(ops, rig):
        x, theta = rig.random(5, heads * size), rig.host(5, pairs)
        ops.rope(x, size, rig.put(torch.cat([theta.cos(), theta.sin()], 1)), stride)
        return [x]

    conforms(case)


@pytest.mark.parametrize("maximum", [False, True])
def test_pool(conforms, maximum):
    def case(ops, rig):
        x, spans = rig.random(50, 150), rig.ints([[0, 1], [1, 41], [7, 7], [5, 9], [44, 50]])
        x[47, 3] = torch.nan
        outs = [rig.empty(5, 150, dtype) for dtype in (None, torch.float32)]
        for out in outs:
            ops.pool(x, spans, out, maximum)
        return outs

    conforms(case)
