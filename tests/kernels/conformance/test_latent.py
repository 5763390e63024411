"""Latent attention, on shuffled pages of a pool that starts as NaN."""

import pytest
import torch

from tests.kernels.conformance.test_attention import DECODE, DRAFTS, MIXED, ROUNDED_KV
from tgi_py.kernels.latent import LatentParams

SMALL = LatentParams(heads=4, latent_size=64, rotary_size=16, scale=0.1, paired=True)


def new_cache(rig, table, latent):
    """All NaN, with one block more than the table names."""
    cache = rig.ops.new_latent_cache(table.numel() + 1, latent.latent_size, latent.rotary_size)
    rig.caches.append(cache)
    for tensor in cache.tensors:
        tensor.view(torch.uint8).fill_(255)
    return cache


def attend(rows, latent, padding=2):
    """Stores each row's earlier tokens in one step, then stores and attends in another."""

    def case(ops, rig):
        table = rig.block_table(4, max(before + new for _, before, new in rows))
        cache, width = new_cache(rig, table, latent), latent.heads * latent.latent_size

        def store(batch):
            tokens, rotary = batch.shape.tokens, latent.rotary_size
            q_rotary = rig.random(tokens, latent.heads * rotary)
            kv, theta = (
                rig.random(tokens, latent.latent_size + rotary),
                rig.host(tokens, rotary // 2),
            )
            angles = rig.put(torch.cat([theta.cos(), theta.sin()], 1))
            ops.latent_store(q_rotary, kv, latent, angles, cache, batch)
            return q_rotary

        earlier = sorted(((s, 0, before) for s, before, _ in rows if before), key=lambda r: r[2])
        store(rig.batch(earlier, table))
        batch = rig.batch(rows, table, padding=padding)
        q_rotary, out = store(batch), rig.empty(batch.shape.tokens, width)
        ops.latent_attend(rig.random(len(out), width), q_rotary, latent, cache, batch, out)
        if not out.is_meta:
            assert all((t[0].view(torch.uint8) == 255).all() for t in cache.tensors), "stray write"
        return [q_rotary[:-padding], out[:-padding]]

    return case


@pytest.mark.parametrize("rows", [DECODE, DRAFTS, MIXED], ids=["decode", "drafts", "mixed"])
def test_ragged_rows(conforms, rows):
    conforms(attend(rows, SMALL), tolerance=ROUNDED_KV)


@pytest.mark.parametrize(("heads", "size", "rotary"), [(20, 40, 6), (1, 2, 2), (33, 96, 32)])
def test_heads_and_their_sizes(conforms, heads, size, rotary):
    latent = LatentParams(heads, size, rotary, (size + rotary) ** -0.5)
    conforms(attend([(1, 70, 2), (0, 60, 9)], latent), tolerance=ROUNDED_KV)


@pytest.mark.parametrize(
    "kv_dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2], ids=["int8", "e4m3", "e5m2"]
)
def test_eight_bit_cache(conforms, kv_dtype):
    case = attend([(1, 140, 2), (0, 70, 12)], SMALL)
    conforms(case, kv_dtype, tolerance=0.02)  # a value may round either way


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 128, 512), (15, 40, 70)])
def test_head_linear(conforms, tokens, inputs, outputs):
    def case(ops, rig):
        stack = ops.pack_heads(rig.host(3, inputs, outputs, scale=inputs**-0.5).mT)
        out = rig.empty(tokens, 3 * outputs)
        ops.head_linear(rig.random(tokens, 3 * inputs), stack, out)
        return [out]

    conforms(case)
