"""A token's result is the same, bit for bit, whatever shares its step and its threads."""

import pytest
import torch

from tests.kernels.conformance.rig import Rig
from tgi_py.kernels.cpu.ops import CpuOps
from tgi_py.kernels.operands import AttentionParams, Code

WEIGHTS = {
    "bf16": lambda rig: rig.host(150, 96).bfloat16(),
    "fp32": lambda rig: rig.host(150, 96),
    "int8": lambda rig: rig.quantized(Code.INT8, 150, 96, 32, integer_math=True),
    "int4": lambda rig: rig.quantized(Code.INT4, 150, 96, 32, integer_math=True),
    "table": lambda rig: rig.quantized(Code.TABLE4, 150, 96, 48),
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
    ],
    ids=["grouped", "narrow", "window", "alibi"],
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
