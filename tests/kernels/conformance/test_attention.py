"""RoPE, the KV cache and attention, on shuffled pages of a pool that starts as NaN."""

from dataclasses import replace

import pytest
import torch

from tgi_py.kernels.operands import AttentionParams
from tgi_py.specs.positions import QueryScaling

# (slot, tokens before, new tokens)
DECODE = [(2, 0, 1), (0, 63, 1), (3, 64, 1), (1, 300, 1)]
DRAFTS = [(1, 126, 4), (0, 5, 1), (2, 60, 8)]
MIXED = [(3, 17, 1), (1, 0, 2), (0, 0, 37), (2, 200, 70)]
PLAIN = AttentionParams(heads=4, kv_heads=2, head_size=64, scale=0.125)
ROUNDED_KV = 2e-3  # a key may round either way after RoPE


def attend(rows, attention, rotary=0, alibi=False, sinks=False, padding=2, spans=()):
    """Stores each row's earlier tokens in one step, then stores and attends in another.

    `spans` are the ranges of positions whose tokens see each other, in every row.
    """

    def case(ops, rig):
        slopes = rig.put(0.5 ** torch.arange(1.0, attention.heads + 1)) if alibi else None
        sink_scores = rig.put(2 + 2 * rig.host(attention.heads)) if sinks else None
        layer = replace(attention, slopes=slopes, sinks=sink_scores)
        width = layer.heads * layer.head_size
        table = rig.block_table(4, max(before + new for _, before, new in rows))
        cache = rig.cache(table, layer.kv_heads, layer.head_size)

        def store(batch):
            qkv = rig.random(batch.shape.tokens, width + 2 * layer.kv_heads * layer.head_size)
            theta = rig.host(batch.shape.tokens, rotary // 2)
            angles = rig.put(torch.cat([theta.cos(), theta.sin()], 1)) if rotary else None
            ops.rope_store(qkv, layer, angles, cache, batch)
            return qkv[:, :width]

        earlier = sorted(((s, 0, before) for s, before, _ in rows if before), key=lambda r: r[2])
        store(rig.batch(earlier, table))
        for slot, before, _ in rows if layer.window else ():
            # The scheduler frees the blocks before the window. Block 0 stays NaN.
            table[slot, : max(before - layer.window + 1, 0) // ops.block_size] = 0
        batch = rig.batch(rows, table, padding=padding)
        if spans:
            last = [
                next((min(span.stop, before + new) - 1 for span in spans if at in span), at)
                for _, before, new in rows
                for at in range(before, before + new)
            ]
            batch = replace(batch, last_visible=rig.ints(last + [0] * padding))
        q, out = store(batch), rig.empty(batch.shape.tokens, width)
        ops.attend(q, layer, cache, batch, out)
        assert all((t[0].view(torch.uint8) == 255).all() for t in cache.tensors), "stray write"
        assert out[:-padding].isfinite().all()
        return [q[:-padding], out[:-padding]]

    return case


@pytest.mark.parametrize("rows", [MIXED, DECODE, DRAFTS], ids=["mixed", "decode", "drafts"])
def test_ragged_rows(conforms, rows):
    conforms(attend(rows, PLAIN, rotary=64), tolerance=ROUNDED_KV)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"),
    [(2, 2, 80), (3, 1, 96), (4, 1, 128), (2, 1, 256), (20, 1, 16), (71, 1, 6), (2, 1, 7)],
)
def test_heads_and_their_sizes(conforms, heads, kv_heads, head_size):
    attention = AttentionParams(heads, kv_heads, head_size, head_size**-0.5)
    conforms(attend([(1, 70, 2), (0, 66, 9)], attention))


@pytest.mark.parametrize("window", [50, 1, 170])
def test_sliding_window(conforms, window):
    attention = AttentionParams(2, 1, 32, 0.2, window=window)
    conforms(attend([(1, 3, 1), (2, 330, 3), (0, 190, 80)], attention))


@pytest.mark.parametrize("chunk", [50, 1, 128])
def test_chunks(conforms, chunk):
    attention = AttentionParams(2, 1, 32, 0.2, window=chunk, chunked=True)
    conforms(attend([(1, 3, 1), (2, 298, 4), (0, 190, 120)], attention))


SPANS = (range(2, 7), range(20, 150), range(150, 160), range(250, 270))


@pytest.mark.parametrize("window", [None, 40])
def test_tokens_that_see_ahead(conforms, window):
    """In a short row, from a row's middle, from before its start, and across CPU segments."""
    attention = AttentionParams(2, 1, 32, 0.2, window=window, sees_ahead=True)
    rows = [(3, 300, 1), (1, 0, 8), (0, 10, 155), (2, 252, 30)]
    conforms(attend(rows, attention, spans=SPANS))


def test_a_lone_short_row_sees_ahead_across_the_splits_of_its_context(conforms):
    attention = AttentionParams(2, 1, 32, 0.2, sees_ahead=True)
    conforms(attend([(0, 252, 8)], attention, spans=SPANS, padding=1))


def test_only_a_layer_that_sees_ahead_heeds_the_spans(conforms):
    def case(ops, rig):
        outs = []
        for sees_ahead, spans in ((False, ()), (False, SPANS), (True, SPANS)):
            rig.generator.manual_seed(0)
            layer = AttentionParams(2, 1, 32, 0.2, sees_ahead=sees_ahead)
            outs.append(attend([(0, 0, 8)], layer, spans=spans)(ops, rig)[1])
        causal, unheeding, ahead = outs
        assert torch.equal(causal, unheeding)
        moved = (ahead - causal).abs().amax(1) > 0.05
        assert moved.tolist() == [False] * 2 + [True] * 4 + [False] * 2
        return outs

    conforms(case)


@pytest.mark.parametrize("window", [None, 20])
def test_sinks(conforms, window):
    rows = [(3, 0, 1), (1, 300, 2), (0, 0, 37), (2, 200, 20)]
    conforms(attend(rows, AttentionParams(6, 2, 32, 0.2, window=window), sinks=True))


@pytest.mark.parametrize("offset", [0, 1])
def test_query_scaling(conforms, offset):
    attention = AttentionParams(2, 1, 32, 0.1, query_scaling=QueryScaling(0.5, 4, offset))
    conforms(attend([(1, 70, 3), (0, 0, 9)], attention, 32), tolerance=ROUNDED_KV)


def test_queries_alone_are_rotated_and_nothing_is_stored(conforms):
    def case(ops, rig):
        table, theta = rig.block_table(1, 9), rig.host(9, 32)
        cache, q = rig.cache(table, 2, 64), rig.random(9, 4 * 64)
        angles = rig.put(torch.cat([theta.cos(), theta.sin()], 1))
        ops.rope_store(q, PLAIN, angles, cache, rig.batch([(0, 0, 9)], table, padding=0))
        assert all((t.view(torch.uint8) == 255).all() for t in cache.tensors)
        return [q]

    conforms(case)


def test_soft_cap(conforms):
    conforms(attend(MIXED, AttentionParams(2, 1, 32, scale=1.0, cap=4.0)))


def test_alibi(conforms):
    conforms(attend(MIXED, AttentionParams(6, 2, 32, 0.2), alibi=True))


@pytest.mark.parametrize(
    ("rotary", "paired", "clip"), [(20, False, None), (80, True, None), (32, True, 1.0)]
)
def test_rope(conforms, rotary, paired, clip):
    attention = AttentionParams(2, 1, 80, 0.1, paired=paired, clip=clip)
    conforms(attend([(1, 5, 3)], attention, rotary), tolerance=ROUNDED_KV)


@pytest.mark.parametrize(
    "kv_dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2], ids=["int8", "e4m3", "e5m2"]
)
def test_eight_bit_cache(conforms, kv_dtype):
    case = attend([(1, 140, 2), (0, 70, 12)], AttentionParams(2, 1, 80, 0.1))
    conforms(case, kv_dtype, tolerance=0.02)  # a value may round either way


@pytest.mark.parametrize("shape", ["flat", "spike", "zero", "huge"])
def test_extreme_keys_and_values(conforms, shape):
    """All alike and of one sign, which gives integer sums their largest values."""

    def case(ops, rig):
        table = rig.block_table(1, 256)
        cache, batch = rig.cache(table, 1, 64), rig.batch([(0, 0, 256)], table, padding=0)
        head = {"flat": [2.0] * 64, "spike": [9.0] + [0.0] * 63, "zero": [0.0] * 64}
        qkv = rig.put(torch.tensor(head.get(shape, [3e3] * 64)).repeat(256, 3))
        out, attention = rig.empty(256, 64), AttentionParams(1, 1, 64, 1e-3)
        ops.rope_store(qkv, attention, None, cache, batch)
        ops.attend(qkv[:, :64], attention, cache, batch, out)
        return [out]

    conforms(case, tolerance=ROUNDED_KV)


def test_pages_past_two_billion_elements(conforms):
    """Only the pool's last page is touched, so the rest takes no memory."""

    def case(ops, rig):
        blocks = 2**31 // (ops.block_size * 2 * 2 * 64) + 2
        cache = ops.new_cache(blocks, 2, 64)
        rig.caches.append(cache)
        batch = rig.batch([(0, 0, 5)], rig.ints([[blocks - 1]]))
        qkv, out = rig.random(7, 8 * 64), rig.empty(7, 4 * 64)
        ops.rope_store(qkv, PLAIN, None, cache, batch)
        ops.attend(qkv[:, : 4 * 64], PLAIN, cache, batch, out)
        return [out[:5]]

    conforms(case)
