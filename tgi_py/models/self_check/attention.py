"""Checks of RoPE, the KV cache and attention. Each takes its op's traced arguments."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tgi_py.kernels.operands import AttentionParams
from tgi_py.models.self_check.harness import SUMMED, Harness, Pair, Row

_FULL_BLOCKS = 3  # that are filled. Long contexts use them again and again, in a random order
_TAIL = 13  # tokens in one more block, with which every context ends
_WINDOW_BLOCKS = 5  # a longer window is cut to about this, which is the same compiled code
# Keys and values, as shares of their head's largest. In no 8-bit type is one near a tie, where
# two right kernels could round it apart.
_LEVELS = (1 / 8, 1 / 4, 5 / 8, 1.0)
_SCORE_SPREADS = (1.0, 2.0, 12.0)  # from many keys that matter to a few, and to a soft cap


def _new_caches(harness: Harness, attention: AttentionParams, blocks: int) -> Pair:
    sides = harness.ops, harness.reference
    caches = Pair(*(o.new_cache(blocks, attention.kv_heads, attention.head_size) for o in sides))
    for tensor in caches.device.tensors:
        tensor.view(torch.uint8).fill_(0xFF)  # NaN, which spreads if a kernel reads it
    return caches


def rope_store(
    harness: Harness, qkv: Tensor, attention: AttentionParams, angles: Tensor | None
) -> None:
    """Checks Q. What it stores can be read only by attention, whose check covers that."""
    batch = harness.batch([Row(0, 3, 3)], padding=1)
    [heads] = harness.buffers(4, qkv)
    size = min(attention.clip or 1.0, 1000.0)  # so that some values are clipped
    harness.fill(heads, heads.host * size)
    turns = None
    if angles is not None:
        radians = 3 * harness.noise(4, angles.shape[1] // 2)
        turns = harness.pair(torch.cat([radians.cos(), radians.sin()], 1))
    caches = _new_caches(harness, attention, 1)
    harness.run("rope_store", heads, harness.record(attention), turns, caches, batch)
    queries = Pair(*(side[:3, : attention.heads * attention.head_size] for side in heads))
    harness.expect(queries, "the queries", typical=size)


def _filled_caches(
    harness: Harness, qkv: Tensor, attention: AttentionParams, angles: Tensor | None
) -> tuple[Pair, float]:
    """Caches that hold the same values on both sides, and the root mean square of those."""
    tokens, size = _FULL_BLOCKS * harness.ops.block_size + _TAIL, attention.head_size
    shape = (tokens, 2 * attention.kv_heads, size)
    levels = torch.tensor([sign * level for level in _LEVELS for sign in (-1, 1)])
    kv = levels[harness.integers(len(levels), *shape)]
    kv[..., 0] = 1.0
    kv *= 1 + harness.integers(3, *shape[:2], 1) / 2  # a scale for each token and head
    if attention.clip is not None and attention.clip < 2:
        kv *= 2.0 ** math.floor(math.log2(attention.clip / 2))
    [heads] = harness.buffers(tokens, qkv)
    harness.fill(Pair(*(side[:, attention.heads * size :] for side in heads)), kv.flatten(1))
    turns = None
    if angles is not None:
        # Quarter turns only swap values and signs, so the keys stay on those levels.
        radians = harness.integers(4, tokens, angles.shape[1] // 2) * (math.pi / 2)
        turns = harness.pair(torch.cat([radians.cos(), radians.sin()], 1).round())
    table = torch.tensor([[*reversed(range(_FULL_BLOCKS)), _FULL_BLOCKS]], dtype=torch.int32)
    batch = harness.batch([Row(0, tokens, tokens)], block_table=table)
    caches = _new_caches(harness, attention, _FULL_BLOCKS + 1)
    harness.run("rope_store", heads, harness.record(attention), turns, caches, batch)
    return caches, float(kv.square().mean().sqrt())


def attend(
    harness: Harness,
    q: Tensor,
    attention: AttentionParams,
    out: Tensor,
    qkv: Tensor,
    angles: Tensor | None,
) -> None:
    block, size = harness.ops.block_size, attention.head_size
    if attention.window is not None:
        attention = replace(attention, window=min(attention.window, _WINDOW_BLOCKS * block + 7))
    caches, key_size = _filled_caches(harness, qkv, attention, angles)
    layer = harness.record(attention)
    # One token on a long context, and a token with drafts. Then a prompt's later chunk, and a
    # whole prompt of more than one tile of queries.
    decode = [Row(0, 12 * block + _TAIL, 1), Row(1, block + _TAIL - 2, 4)]
    prefill = [Row(2, 6 * block + _TAIL, 20), Row(3, 2 * block + _TAIL, 2 * block + _TAIL)]
    table = harness.integers(_FULL_BLOCKS, 4, 16)
    for row in decode + prefill:
        table[row.slot, row.length // block] = _FULL_BLOCKS

    batch = harness.batch(decode + prefill, block_table=table)
    tokens, short = batch.host.shape.tokens, sum(row.tokens for row in decode)
    queries, result = harness.buffers(tokens, q, out)
    spreads = torch.tensor(_SCORE_SPREADS)[harness.integers(3, tokens, attention.heads, 1)]
    spreads /= attention.scale * math.sqrt(size) * key_size
    harness.fill(queries, (queries.host.unflatten(1, (-1, size)) * spreads).flatten(1))
    harness.run("attend", queries, layer, caches, batch, result)
    want = result.host.unflatten(1, (-1, size))
    typical = want.square().mean(2, keepdim=True).sqrt()

    def expect(got: Tensor, rows: slice, what: str) -> None:
        heads = Pair(got[rows].unflatten(1, (-1, size)), want[rows])
        harness.expect(heads, f"{what}, on a cache that rope_store filled", SUMMED, typical[rows])

    expect(result.device, slice(short), "decode attention")
    expect(result.device, slice(short, None), "prefill attention")
    # The more rows a step has, the fewer parts each context is split into: a few, and then one.
    for programs in (harness.processors, 4 * harness.processors):
        padding = max(1, programs // attention.kv_heads - len(decode))
        padded, got = harness.on_device(short + padding, q, out)
        padded[:short] = queries.device[:short]
        batch = harness.batch(decode, padding, block_table=table)
        harness.ops.attend(padded, layer.device, caches.device, batch.device, got)
        expect(got, slice(short), f"decode attention with {len(decode) + padding} rows")
