"""Checks of RoPE, the KV cache and attention. Each takes its op's traced arguments."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tgi_py.kernels.operands import AttentionParams
from tgi_py.models.self_check.harness import SUM_EPSILONS, CheckedRow, Harness, Pair

_FULL_BLOCKS = 3  # KV blocks that are filled; long contexts repeat them in a random order
_TAIL = 13  # tokens in the partly filled block that ends every context
_WINDOW_BLOCKS = 5  # longer sliding windows are cut to about this; the compiled code is the same
# Keys and values, as fractions of their head's largest. None is near a rounding tie in any 8-bit
# type, where two correct kernels could round differently.
_LEVELS = (1 / 8, 1 / 4, 5 / 8, 1.0)
_SCORE_STDS = (1.0, 2.0, 12.0)  # for a flat softmax, a peaked one, and scores that reach a soft cap


def _new_caches(harness: Harness, attention: AttentionParams, blocks: int) -> Pair:
    sides = harness.ops, harness.reference
    caches = Pair(*(o.new_cache(blocks, attention.kv_heads, attention.head_size) for o in sides))
    for tensor in caches.device.tensors:
        tensor.view(torch.uint8).fill_(0xFF)  # NaN, which spreads if a kernel reads it
    return caches


def rope_store(
    harness: Harness, qkv: Tensor, attention: AttentionParams, angles: Tensor | None
) -> None:
    """Checks the rotated Q. Only attention can read the cached K and V, so `attend` checks them."""
    batch = harness.batch([CheckedRow(0, 3, 3)], padding=1)
    [heads] = harness.buffers(4, qkv)
    size = min(attention.clip or 1.0, 1000.0)  # so that some values are clipped
    harness.fill(heads, heads.host * size)
    cos_sin = None
    if angles is not None:
        radians = 3 * harness.noise(4, angles.shape[1] // 2)
        cos_sin = harness.pair(torch.cat([radians.cos(), radians.sin()], 1))
    caches = _new_caches(harness, attention, 1)
    harness.run("rope_store", heads, harness.pair_fields(attention), cos_sin, caches, batch)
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
    cos_sin = None
    if angles is not None:
        # Quarter turns only swap values and signs, so the keys stay on those levels.
        radians = harness.integers(4, tokens, angles.shape[1] // 2) * (math.pi / 2)
        cos_sin = harness.pair(torch.cat([radians.cos(), radians.sin()], 1).round())
    table = torch.tensor([[*reversed(range(_FULL_BLOCKS)), _FULL_BLOCKS]], dtype=torch.int32)
    batch = harness.batch([CheckedRow(0, tokens, tokens)], block_table=table)
    caches = _new_caches(harness, attention, _FULL_BLOCKS + 1)
    harness.run("rope_store", heads, harness.pair_fields(attention), cos_sin, caches, batch)
    return caches, float(kv.square().mean().sqrt())


def attend(
    harness: Harness,
    q: Tensor,
    attention: AttentionParams,
    out: Tensor,
    qkv: Tensor,
    angles: Tensor | None,
) -> None:
    """Checks decode and prefill attention. `qkv` and `angles` are those of `rope_store`."""
    block, size = harness.ops.block_size, attention.head_size
    if attention.window is not None:
        attention = replace(attention, window=min(attention.window, _WINDOW_BLOCKS * block + 7))
    caches, key_size = _filled_caches(harness, qkv, attention, angles)
    layer = harness.pair_fields(attention)
    # Decode: one token on a long context, and one with draft tokens. Prefill: a later chunk, and a
    # whole prompt of more than one tile of queries.
    decode = [CheckedRow(0, 12 * block + _TAIL, 1), CheckedRow(1, block + _TAIL - 2, 4)]
    prefill = [
        CheckedRow(2, 6 * block + _TAIL, 20),
        CheckedRow(3, 2 * block + _TAIL, 2 * block + _TAIL),
    ]
    table = harness.integers(_FULL_BLOCKS, 4, 16)
    for row in decode + prefill:
        table[row.slot, row.length // block] = _FULL_BLOCKS

    batch = harness.batch(decode + prefill, block_table=table)
    tokens, decode_tokens = batch.host.shape.tokens, sum(row.tokens for row in decode)
    queries, result = harness.buffers(tokens, q, out)
    score_stds = torch.tensor(_SCORE_STDS)[harness.integers(3, tokens, attention.heads, 1)]
    score_stds /= attention.scale * math.sqrt(size) * key_size
    harness.fill(queries, (queries.host.unflatten(1, (-1, size)) * score_stds).flatten(1))
    harness.run("attend", queries, layer, caches, batch, result)
    expected = result.host.unflatten(1, (-1, size))
    typical = expected.square().mean(2, keepdim=True).sqrt()

    def expect(actual: Tensor, rows: slice, what: str) -> None:
        heads = Pair(actual[rows].unflatten(1, (-1, size)), expected[rows])
        harness.expect(
            heads, f"{what}, on a cache that rope_store filled", SUM_EPSILONS, typical[rows]
        )

    expect(result.device, slice(decode_tokens), "decode attention")
    expect(result.device, slice(decode_tokens, None), "prefill attention")
    # Decode attention splits each context into fewer parts as the batch grows. Padding rows reach
    # the cases of a few parts and of one.
    for programs in (harness.processors, 4 * harness.processors):
        padding = max(1, programs // attention.kv_heads - len(decode))
        padded, actual = harness.on_device(decode_tokens + padding, q, out)
        padded[:decode_tokens] = queries.device[:decode_tokens]
        batch = harness.batch(decode, padding, block_table=table)
        harness.ops.attend(padded, layer.device, caches.device, batch.device, actual)
        expect(actual, slice(decode_tokens), f"decode attention with {len(decode) + padding} rows")
