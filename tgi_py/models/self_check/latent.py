"""Checks of latent attention's ops. Each takes its op's traced arguments."""

import math

import torch
from torch import Tensor

from tgi_py.kernels.latent import LatentParams
from tgi_py.models.self_check.attention import (
    FULL_BLOCKS,
    check_rows,
    exact_angles,
    exact_values,
    filling_batch,
    poisoned,
    random_angles,
    score_stds,
)
from tgi_py.models.self_check.harness import SUM_EPSILONS, CheckedRow, Harness, Pair
from tgi_py.models.self_check.samples import MatrixSample

_TOKENS = (1, 20)  # cuBLAS has other kernels for a single row


def head_linear(harness: Harness, x: Tensor, stack: MatrixSample, out: Tensor) -> None:
    heads = len(stack.weights)
    stacks = Pair(stack.packed, harness.reference.pack_heads(stack.weights))
    typical = stack.weights.norm(dim=2).clamp(min=torch.finfo(harness.ops.dtype).tiny)
    for tokens in _TOKENS:
        inputs, outputs = harness.buffers(tokens, x, out)
        expected = torch.empty(tokens, heads, len(stack.rows))
        harness.run("head_linear", inputs, stacks, Pair(outputs.device, expected.flatten(1)))
        actual = outputs.device.unflatten(1, (heads, -1))[:, :, stack.rows.to(harness.ops.device)]
        harness.expect(
            Pair(actual, expected), f"a product of {tokens} tokens", SUM_EPSILONS, typical
        )


def _new_caches(harness: Harness, latent: LatentParams, blocks: int) -> Pair:
    sizes = blocks, latent.latent_size, latent.rotary_size
    return poisoned(Pair(*(o.new_latent_cache(*sizes) for o in (harness.ops, harness.reference))))


def latent_store(
    harness: Harness, q_rotary: Tensor, kv: Tensor, latent: LatentParams, angles: Tensor
) -> None:
    """Checks the rotated Q. Only attention can read the cache, so `latent_attend` checks that."""
    batch = harness.batch([CheckedRow(0, 3, 3)], padding=1)
    queries, stored = harness.buffers(4, q_rotary, kv)
    cos_sin, caches = random_angles(harness, 4, angles), _new_caches(harness, latent, 1)
    harness.run("latent_store", queries, stored, latent, cos_sin, caches, batch)
    harness.expect(Pair(*(side[:3] for side in queries)), "the queries")


def latent_attend(
    harness: Harness,
    q_latent: Tensor,
    q_rotary: Tensor,
    latent: LatentParams,
    out: Tensor,
    kv: Tensor,
    angles: Tensor,
) -> None:
    """Checks decode and prefill attention. `kv` and `angles` are those of `latent_store`."""
    batch, sizes = filling_batch(harness), (latent.latent_size, latent.rotary_size)
    tokens = batch.host.shape.tokens
    unused, stored = harness.buffers(tokens, q_rotary, kv)
    harness.fill(stored, torch.cat([exact_values(harness, tokens, size) for size in sizes], dim=1))
    key_length = float(stored.host.square().mean().sqrt()) * math.sqrt(sum(sizes))
    caches, cos_sin = (
        _new_caches(harness, latent, FULL_BLOCKS + 1),
        exact_angles(harness, tokens, angles),
    )
    harness.run("latent_store", unused, stored, latent, cos_sin, caches, batch)

    def make_queries(tokens: int) -> list[Pair]:
        queries = harness.buffers(tokens, q_latent, q_rotary)
        stds = score_stds(harness, tokens, latent.heads) / (latent.scale * key_length)
        for part in queries:
            harness.fill(part, (part.host.unflatten(1, (latent.heads, -1)) * stds).flatten(1))
        return queries

    traced = q_latent, q_rotary, out
    check_rows(harness, "latent_attend", traced, make_queries, (latent, caches), latent.heads)
