"""A token's result is the same, bit for bit, whatever shares its step and its threads."""

import pytest
import torch

from tests.kernels.conformance.rig import Rig
from tests.kernels.conformance.test_latent import new_cache
from tgi_py.kernels.cpu.ops import CpuOps
from tgi_py.kernels.latent import LatentParams
from tgi_py.kernels.operands import AttentionParams, Code

WEIGHTS = {
    "bf16": lambda rig: rig.host(150, 96).bfloat16(),
    "fp32": lambda rig: rig.host(150, 96),
    "int8": lambda rig: rig.quantized(Code.INT8, 150, 96, 32, integer_math=True),
    "int4": lambda rig: rig.quantized(Code.INT4, 150, 96, 32, integer_math=True),
    "table": lambda rig: rig.quantized(Code.TABLE4, 150, 96, 48),
    "int4-zeros": lambda rig: rig.quantized(Code.INT4, 150, 96, 48, zeros=True),
    "fp8": lambda rig: rig.quantized(Code.FP8, 150, 96, 48),
}


def back_end(threads, kv_dtype=torch.float16):
    ops = CpuOps(kv_dtype, threads)
    return ops, Rig(ops, torch.float32)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_linear(weights):
    def project(threads, rows):
        ops, rig = back_end(threads)
        matrix, x = ops.pack(WEIGHTS[weights](rig), rig.host(150)), rig.random(2100, 96)
        out = rig.empty(2100, 150)
        ops.linear(x[:rows], matrix, out[:rows])
        return out[:rows]

    whole = project(1, 2100)  # several bands
    for threads, rows in [(2, 2100), (3, 16), *((2, rows) for rows in range(1, 8))]:
        assert torch.equal(project(threads, rows), whole[:rows])


@pytest.mark.parametrize(
    ("code", "group"), [(Code.FP8, 601), (Code.FP8, 604), (Code.FP8, 208), (Code.INT4, 208)]
)
def test_weights_dequantised_once_for_many_rows(code, group):
    """Groups straddle the chunks, and the last chunk is short."""
    ops, rig = back_end(2, torch.float32)
    inputs = group if group > 600 else 3 * group
    matrix = ops.pack(rig.quantized(code, 70, inputs, group), rig.host(70))
    assert matrix.unit.method == "dequantizing"
    x, alone = rig.random(200, inputs), rig.empty(200, 70)
    for row, out in zip(x.split(1), alone.split(1), strict=True):
        ops.linear(row, matrix, out)
    for rows in [*range(2, 20), 200]:
        ops.linear(x[:rows], matrix, together := rig.empty(rows, 70))
        assert torch.equal(together, alone[:rows])


def attended(attention, kv_dtype, threads, cuts, neighbours=0):
    """600 tokens, in steps that end at `cuts`, beside rows that have a token in each step."""
    ops, rig = back_end(threads, kv_dtype)
    width = attention.heads * attention.head_size
    tokens = rig.host(600, width + 2 * attention.kv_heads * attention.head_size)
    table = rig.block_table(8, 600)
    cache, results = rig.cache(table, attention.kv_heads, attention.head_size), []
    for step, (start, end) in enumerate(zip([0, *cuts], [*cuts, 600], strict=True)):
        rows = [(1 + n, step, 1) for n in range(neighbours)] + [(0, start, end - start)]
        batch = rig.batch(rows, table, padding=0)
        qkv = torch.cat([rig.host(neighbours, tokens.shape[1]), tokens[start:end]])
        out = rig.empty(len(qkv), width)
        ops.rope_store(qkv, attention, None, cache, batch)
        ops.attend(qkv[:, :width], attention, cache, batch, out)
        results.append(out[neighbours:])
    return torch.cat(results)


@pytest.mark.parametrize(
    ("attention", "kv_dtype"),
    [
        (AttentionParams(9, 3, 64, 0.125), torch.int16),
        (AttentionParams(4, 1, 24, 0.3, window=70), torch.int16),
        (AttentionParams(2, 2, 80, 0.3, window=300, cap=3.0), torch.float32),
        (AttentionParams(7, 1, 16, 0.3, window=5, slopes=torch.linspace(0, 1, 7)), torch.int8),
        (
            AttentionParams(4, 2, 16, 0.3, window=270, chunked=True, sinks=torch.ones(4)),
            torch.int16,
        ),
    ],
    ids=["grouped", "narrow", "window", "alibi", "chunks-sinks"],
)
def test_attention(attention, kv_dtype):
    whole = attended(attention, kv_dtype, 1, [])
    assert whole.isfinite().all()
    for threads, cuts, neighbours in [
        (2, [], 0),
        (2, range(1, 600), 0),  # decoding, with the context split between threads
        (3, range(5, 600, 7), 0),
        (2, [1, 31, 255, 257, 300, 512, 598], 7),
    ]:
        assert torch.equal(attended(attention, kv_dtype, threads, cuts, neighbours), whole)


@pytest.mark.parametrize("heads", [5, 16])
def test_latent_attention(heads):
    latent = LatentParams(heads, 40, 8, 0.2)

    def attend(threads, cuts, neighbours=0):
        ops, rig = back_end(threads, torch.int16)
        widths = [heads * 24, heads * 8, 48, 8]  # the queries' two parts, kv and the angles
        tokens, table = rig.host(600, sum(widths)), rig.block_table(8, 600)
        cache, results = new_cache(rig, table, latent), []
        key_up = ops.pack_heads(rig.host(heads, 40, 24, scale=0.2))
        for step, (start, end) in enumerate(zip([0, *cuts], [*cuts, 600], strict=True)):
            rows = [(1 + n, step, 1) for n in range(neighbours)] + [(0, start, end - start)]
            batch = rig.batch(rows, table, padding=0)
            inputs = torch.cat([rig.host(neighbours, sum(widths)), tokens[start:end]])
            q_plain, q_rotary, kv, angles = inputs.split(widths, dim=1)
            q_latent, out = (rig.empty(len(inputs), heads * 40) for _ in range(2))
            ops.head_linear(q_plain, key_up, q_latent)
            ops.latent_store(q_rotary, kv, latent, angles, cache, batch)
            ops.latent_attend(q_latent, q_rotary, latent, cache, batch, out)
            results.append(out[neighbours:])
        return torch.cat(results)

    whole = attend(1, [])
    assert whole.isfinite().all()
    for case in [(2, [250, *range(251, 270), 599]), (3, range(5, 600, 37)), (2, [1, 255, 598], 7)]:
        assert torch.equal(attend(*case), whole)


@pytest.mark.parametrize("stale", [torch.nan, torch.inf, -3e38])
def test_what_a_block_held_before_changes_nothing(stale):
    """Integer sums read a block's unused places too."""

    def attend(code, scale):
        ops = CpuOps(torch.int16, 1)
        rig, attention = Rig(ops, ops.dtype), AttentionParams(2, 1, 64, 0.125)
        table = rig.block_table(1, 45)
        cache, batch = rig.cache(table, 1, 64), rig.batch([(0, 0, 45)], table, padding=0)
        cache.blocks.fill_(code)
        cache.scales.fill_(scale)
        qkv, out = rig.random(45, 4 * 64), rig.empty(45, 2 * 64)
        ops.rope_store(qkv, attention, None, cache, batch)
        ops.attend(qkv[:, : 2 * 64], attention, cache, batch, out)
        return out

    assert torch.equal(attend(-32768, stale), attend(0, 0))
