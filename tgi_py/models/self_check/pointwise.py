"""Checks of the ops that treat each token by itself. Each takes its op's traced arguments."""

from dataclasses import replace

import torch
from torch import Tensor

from tgi_py.kernels.operands import NormParams, RouterParams
from tgi_py.models.self_check.harness import CheckedRow, Harness, Pair
from tgi_py.models.self_check.trace import TRACED_SLOTS
from tgi_py.specs.activation import Activation

_TOKENS = 3


def read_tokens(harness: Harness, out: Tensor) -> None:
    history = harness.integers(1 << 18, TRACED_SLOTS, 201)
    batch = harness.batch([CheckedRow(2, 7, 1), CheckedRow(1, 200, 150)], history=history)
    ids = harness.pair(torch.full((batch.host.shape.tokens,), -1, dtype=out.dtype))
    harness.run("read_tokens", batch, ids)
    harness.expect(ids)


def gather(harness: Harness, x: Tensor, index: Tensor, out: Tensor) -> None:
    source, picked = harness.buffers(_TOKENS, x, out)
    harness.run("gather", source, harness.pair(torch.tensor([2, 0, 2], dtype=index.dtype)), picked)
    harness.expect(picked)


def add(harness: Harness, x: Tensor, out: Tensor, scale: float = 1.0) -> None:
    term, total = harness.buffers(_TOKENS, x, out)
    harness.run("add", term, total, scale)
    harness.expect(total, typical=max(1.0, abs(scale)))


def _random_norm(harness: Harness, like: NormParams) -> Pair:
    weight = 1 + harness.noise(*like.weight.shape) / 4
    bias = None if like.bias is None else harness.noise(*like.bias.shape)
    return harness.pair_fields(replace(like, weight=weight, bias=bias))


def _denormalize(harness: Harness, buffer: Pair) -> Pair:
    """Scales and shifts the noise, which a norm would otherwise leave almost unchanged."""
    harness.fill(buffer, 2 * buffer.host + 1)
    return buffer


def norm(harness: Harness, x: Tensor, like: NormParams, out: Tensor) -> None:
    source, normed = harness.buffers(_TOKENS, x, out)
    harness.run("norm", _denormalize(harness, source), _random_norm(harness, like), normed)
    harness.expect(normed)


def add_norm(
    harness: Harness, x: Tensor, residual: Tensor, like: NormParams, out: Tensor, scale: float = 1.0
) -> None:
    term, total, normed = harness.buffers(_TOKENS, x, residual, out)
    weights = _random_norm(harness, like)
    harness.run("add_norm", term, _denormalize(harness, total), weights, normed, scale)
    harness.expect(total, "the residual", typical=max(1.0, abs(scale)))
    harness.expect(normed)


def norm_heads(harness: Harness, x: Tensor, like: NormParams) -> None:
    [heads] = harness.buffers(_TOKENS, x)
    harness.run("norm_heads", _denormalize(harness, heads), _random_norm(harness, like))
    harness.expect(heads)


def sum_squares(harness: Harness, x: Tensor, scale: float, out: Tensor) -> None:
    source, sums = harness.buffers(_TOKENS, x, out)
    harness.run("sum_squares", source, scale, sums)
    harness.expect(sums, typical=0.0)


def norm_slice(harness: Harness, mean_squares: Tensor, like: NormParams, x: Tensor) -> None:
    squares, normed = harness.buffers(_TOKENS, mean_squares, x)
    harness.fill(squares, 2 + squares.host.square())
    harness.run("norm_slice", squares, _random_norm(harness, like), normed)
    harness.expect(normed)


def rescale(harness: Harness, factor: Tensor, x: Tensor) -> None:
    [scaled] = harness.buffers(_TOKENS, x)
    harness.run("rescale", harness.pair(torch.tensor([0.3])), scaled)
    harness.expect(scaled)


def activate(
    harness: Harness, x: Tensor, activation: Activation, out: Tensor, limit: float | None = None
) -> None:
    source, result = harness.buffers(_TOKENS, x, out)
    harness.fill(source, source.host * (limit or 1))
    harness.run("activate", source, activation, result, *([limit] if limit else []))
    harness.expect(result)


def sigmoid_gate(harness: Harness, gate: Tensor, x: Tensor) -> None:
    gates, gated = harness.buffers(_TOKENS, gate, x)
    harness.run("sigmoid_gate", gates, gated)
    harness.expect(gated)


def angles(harness: Harness, frequencies: Tensor, out: Tensor, axes: Tensor | None = None) -> None:
    # Positions stop at 8,000: far beyond it, one fp32 rounding of the angle nears the tolerance.
    offsets = -harness.integers(1000, _TOKENS, 3)
    batch = harness.batch([CheckedRow(2, 8000, 2), CheckedRow(1, 2, 1)], rope_offsets=offsets)
    by_slot = frequencies * torch.linspace(0.5, 1, TRACED_SLOTS)[:, None]
    [result] = harness.buffers(_TOKENS, out)
    harness.run(
        "angles", harness.pair(by_slot), batch, result, None if axes is None else harness.pair(axes)
    )
    harness.expect(result)


def route(
    harness: Harness, logits: Tensor, like: RouterParams, experts: Tensor, weights: Tensor
) -> None:
    scores, topk_ids, topk_weights = harness.buffers(_TOKENS, logits, experts, weights)
    # Spaced apart, so that no rounding can change the order of two experts; and unevenly, so that
    # no two groups have equal sums.
    count = logits.shape[1]
    ranks = harness.noise(_TOKENS, count).argsort(1)
    harness.fill(
        scores, (ranks + torch.rand(ranks.shape, generator=harness.generator) / 2) * (4 / count)
    )
    bias, scales = (
        None if each is None else 1 + harness.noise(count) / 4
        for each in (like.selection_bias, like.expert_scales)
    )
    router = harness.pair_fields(RouterParams(like.routing, bias, scales))
    harness.run("route", scores, router, topk_ids, topk_weights)
    harness.expect(topk_ids, "the choice of experts")
    harness.expect(topk_weights, "the experts' weights", typical=0.0)


def moe_combine(harness: Harness, x: Tensor, weights: Tensor | None, out: Tensor) -> None:
    expert_out, total = harness.buffers(_TOKENS, x, out)
    topk_weights = None
    if weights is not None:
        [topk_weights] = harness.buffers(_TOKENS, weights)
        harness.fill(topk_weights, topk_weights.host.sigmoid() / weights.shape[1])
    harness.run("moe_combine", expert_out, topk_weights, total)
    harness.expect(total)


def add_gated(harness: Harness, x: Tensor, gate: Tensor, out: Tensor) -> None:
    term, gates, total = harness.buffers(_TOKENS, x, gate, out)
    harness.run("add_gated", term, gates, total)
    harness.expect(total)


def scale_logits(harness: Harness, logits: Tensor, scale: float, cap: float | None) -> None:
    [values] = harness.buffers(_TOKENS, logits)
    harness.fill(values, values.host * ((cap or 1.0) / scale))
    harness.run("scale_logits", values, scale, cap)
    harness.expect(values)
