"""Checks of RoPE, the KV cache and attention. Each takes its op's traced arguments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tgi_py.kernels.operands import AttentionParams
from tgi_py.models.self_check.harness import SUM_EPSILONS, CheckedRow, Harness, Pair

FULL_BLOCKS = 3  # KV blocks that are filled; long contexts repeat them in a random order
_TAIL = 13  # tokens in the partly filled block that ends every context
_SPAN = 75  # tokens that see each other; it crosses blocks, and tiles of queries
# Longer sliding windows are cut to about this. The compiled code is the same, and prefill still has
# enough keys to split them.
_WINDOW_BLOCKS = 9
# Keys and values, as fractions of their head's largest. None is near a rounding tie in any 8-bit
# type, where two correct kernels could round differently.
_LEVELS = (1 / 8, 1 / 4, 5 / 8, 1.0)
_SCORE_STDS = (1.0, 2.0, 12.0)  # for a flat softmax, a peaked one, and scores that reach a soft cap


def poisoned(caches: Pair) -> Pair:
    for tensor in caches.device.tensors:
        tensor.view(torch.uint8).fill_(0xFF)  # NaN, which spreads if a kernel reads it
    return caches


def random_angles(harness: Harness, tokens: int, traced: Tensor) -> Pair:
    radians = 3 * harness.noise(tokens, traced.shape[1] // 2)
    return harness.pair(torch.cat([radians.cos(), radians.sin()], 1))


def exact_angles(harness: Harness, tokens: int, traced: Tensor) -> Pair:
    """Quarter turns, which only swap values and signs, so that `exact_values` stay exact."""
    radians = harness.integers(4, tokens, traced.shape[1] // 2) * (math.pi / 2)
    return harness.pair(torch.cat([radians.cos(), radians.sin()], 1).round())


def exact_values(harness: Harness, *shape: int) -> Tensor:
    """Heads of keys or values that every type of cache stores alike on both sides."""
    levels = torch.tensor([sign * level for level in _LEVELS for sign in (-1, 1)])
    values = levels[harness.integers(len(levels), *shape)]
    values[..., 0] = 1.0
    return values * (1 + harness.integers(3, *shape[:-1], 1) / 2)  # a scale for each head


def score_stds(harness: Harness, tokens: int, heads: int) -> Tensor:
    return torch.tensor(_SCORE_STDS)[harness.integers(len(_SCORE_STDS), tokens, heads, 1)]


def filling_batch(harness: Harness) -> Pair:
    """The one row whose tokens fill the `FULL_BLOCKS` + 1 blocks that `check_rows` reads."""
    tokens = FULL_BLOCKS * harness.ops.block_size + _TAIL
    table = torch.tensor([[*reversed(range(FULL_BLOCKS)), FULL_BLOCKS]], dtype=torch.int32)
    return harness.batch([CheckedRow(0, tokens, tokens)], block_table=table)


def check_rows(
    harness: Harness,
    op: str,
    traced: Sequence[Tensor],
    make_queries: Callable[[int], list[Pair]],
    operands: Sequence[Any],
    heads: int,
    span: int | None = None,
) -> None:
    """Checks `op(*queries, *operands, batch, out)` on decode and prefill rows.

    `traced` has the queries' buffers, and then that of `out`. With a `span`, each token sees ahead
    to the end of its run of that many, as an image's tokens do.
    """
    block = harness.ops.block_size
    # Decode: one token on a context of more parts than the merge takes at once, and a row with
    # drafts whose context is not split. Prefill: a later chunk whose keys are split, and a whole
    # prompt of more than one tile of queries.
    num_blocks = max(12, harness.processors // 2)
    decode = [CheckedRow(0, num_blocks * block + _TAIL, 1), CheckedRow(1, block + _TAIL - 2, 4)]
    prefill = [
        CheckedRow(2, 10 * block + _TAIL, 20),
        CheckedRow(3, 2 * block + _TAIL, 2 * block + _TAIL),
    ]
    table = harness.integers(FULL_BLOCKS, 4, num_blocks + 1)
    for row in decode + prefill:
        table[row.slot, row.length // block] = FULL_BLOCKS

    def make_batch(rows: list[CheckedRow], padding: int) -> Pair:
        tables = {"block_table": table}
        if span:
            last_visible = [
                min(position - position % span + span, row.length) - 1
                for row in rows
                for position in range(row.length - row.tokens, row.length)
            ]
            tables["last_visible"] = torch.tensor(last_visible, dtype=torch.int32)
        return harness.batch(rows, padding, **tables)

    batch = make_batch(decode + prefill, 0)
    tokens, decode_tokens = batch.host.shape.tokens, sum(row.tokens for row in decode)
    queries, [result] = make_queries(tokens), harness.buffers(tokens, traced[-1])
    harness.run(op, *queries, *operands, batch, result)
    expected = result.host.unflatten(1, (heads, -1))
    typical = expected.square().mean(2, keepdim=True).sqrt()

    def expect(actual: Tensor, rows: slice | list[int], what: str) -> None:
        by_head = Pair(actual.unflatten(1, (heads, -1)), expected[rows])
        harness.expect(
            by_head, f"{what}, on a cache that the kernels filled", SUM_EPSILONS, typical[rows]
        )

    expect(result.device[:decode_tokens], slice(decode_tokens), "decode attention")
    expect(result.device[decode_tokens:], slice(decode_tokens, None), "prefill attention")

    # The decode rows again, padded as in a graph, and so many that the work list takes two passes.
    repeats, padding = 5 * harness.processors // 2, 2
    rows = [decode[0], *[decode[1]] * repeats, decode[0]]
    sources = [0, *[*range(1, decode_tokens)] * repeats, 0]
    *repeated, actual = harness.on_device(len(sources) + padding, *traced)
    index = torch.tensor(sources).to(harness.ops.device)
    for target, source in zip(repeated, queries, strict=True):
        target[:-padding] = source.device[index]
    on_device = [each.device if isinstance(each, Pair) else each for each in operands]
    getattr(harness.ops, op)(*repeated, *on_device, make_batch(rows, padding).device, actual)
    expect(actual[:-padding], sources, f"decode attention with {len(rows)} rows")


def _new_caches(harness: Harness, attention: AttentionParams, blocks: int) -> Pair:
    sizes = blocks, attention.kv_heads, attention.head_size
    return poisoned(Pair(*(ops.new_cache(*sizes) for ops in (harness.ops, harness.reference))))


def rope_store(
    harness: Harness, qkv: Tensor, attention: AttentionParams, angles: Tensor | None
) -> None:
    """Checks the rotated Q. Only attention can read the cached K and V, so `attend` checks them."""
    # With query scaling, the three tokens straddle the second step in the scale.
    length = 2 * attention.query_scaling.period + 1 if attention.query_scaling else 3
    table = torch.zeros(1, length // harness.ops.block_size + 1, dtype=torch.int32)
    batch = harness.batch([CheckedRow(0, length, 3)], padding=1, block_table=table)
    [heads] = harness.buffers(4, qkv)
    size = min(attention.clip or 1.0, 1000.0)  # so that some values are clipped
    harness.fill(heads, heads.host * size)
    cos_sin = None if angles is None else random_angles(harness, 4, angles)
    caches = _new_caches(harness, attention, 1)
    harness.run("rope_store", heads, harness.pair_fields(attention), cos_sin, caches, batch)
    queries = Pair(*(side[:3, : attention.heads * attention.head_size] for side in heads))
    harness.expect(queries, "the queries", typical=size)


def _filled_caches(
    harness: Harness, qkv: Tensor, attention: AttentionParams, angles: Tensor | None
) -> tuple[Pair, float]:
    """Caches that hold the same values on both sides, and the root mean square of those."""
    batch, size = filling_batch(harness), attention.head_size
    tokens, q_width = batch.host.shape.tokens, attention.heads * size
    kv = exact_values(harness, tokens, 2 * attention.kv_heads, size)
    if attention.clip is not None and attention.clip < 2:
        kv *= 2.0 ** math.floor(math.log2(attention.clip / 2))
    if qkv.shape[1] == q_width:  # the layer reads a cache that another fills
        qkv = qkv.new_empty(len(qkv), q_width + kv[0].numel())
    [heads] = harness.buffers(tokens, qkv)
    harness.fill(Pair(*(side[:, q_width:] for side in heads)), kv.flatten(1))
    cos_sin = None if angles is None else exact_angles(harness, tokens, angles)
    caches = _new_caches(harness, attention, FULL_BLOCKS + 1)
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
    heads, size = attention.heads, attention.head_size
    if attention.window is not None:
        window = min(attention.window, _WINDOW_BLOCKS * harness.ops.block_size + 7)
        attention = replace(attention, window=window)
    if attention.sinks is not None:  # near the largest scores, so that they count
        attention = replace(attention, sinks=3 + harness.noise(heads))
    caches, key_size = _filled_caches(harness, qkv, attention, angles)

    def make_queries(tokens: int) -> list[Pair]:
        [queries] = harness.buffers(tokens, q)
        stds = score_stds(harness, tokens, heads) / (attention.scale * math.sqrt(size) * key_size)
        harness.fill(queries, (queries.host.unflatten(1, (heads, size)) * stds).flatten(1))
        return [queries]

    operands = harness.pair_fields(attention), caches
    for span in (None, _SPAN) if attention.sees_ahead else (None,):
        check_rows(harness, "attend", (q, out), make_queries, operands, heads, span)
