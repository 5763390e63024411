"""Ops that treat each token by itself. A task is one row."""

import math
from typing import NamedTuple

from tgi_py.kernels.cpu.native.constants import LANES
from tgi_py.kernels.cpu.native.language import Floats, Ints, Tile, function, inline, kernel
from tgi_py.kernels.cpu.native.maths import copy, normal_cdf, read, sigmoid, soft_cap, write
from tgi_py.kernels.cpu.native.vector import (
    address_of,
    fma,
    full,
    maximum,
    minimum,
    reduce_sum,
    row,
)
from tgi_py.specs.activation import Activation

_SILU, _GELU, _GELU_TANH = map(int, (Activation.SILU, Activation.GELU, Activation.GELU_TANH))
_RELU_SQUARED, _QUICK_GELU = map(int, (Activation.RELU_SQUARED, Activation.QUICK_GELU))
_TANH = int(Activation.TANH)


class NormArgs(NamedTuple):
    """`NormParams`, as a kernel's argument."""

    weight: Floats
    bias: Floats
    width: int
    eps: float
    centered: int


@kernel
def read_tokens(t: int, history: Ints, slots: Ints, positions: Ints, out: Ints) -> None:
    out[t] = row(history, slots[t])[positions[t]] if slots[t] >= 0 else 0


@kernel
def gather(t: int, x: Floats, index: Ints, width: int, out: Floats) -> None:
    copy(row(x, index[t]), row(out, t), width, 1)


@function
def _add(x: Floats, width: int, scale: float, out: Floats) -> None:
    for i in range(0, width, LANES):
        write(out, i, width, fma(read(x, i, width, 0), scale, read(out, i, width, 0)))


@kernel
def add(t: int, x: Floats, width: int, scale: float, out: Floats) -> None:
    _add(row(x, t), width, scale, row(out, t))


@kernel
def add_gated(t: int, x: Floats, width: int, gate: Floats, out: Floats) -> None:
    _add(row(x, t), width, reduce_sum(sigmoid(full(row(gate, t)[0], "f32", 1, 1))), row(out, t))


@kernel
def moe_combine(t: int, x: Floats, width: int, weights: Floats, k: int, out: Floats) -> None:
    copy(row(x, t * k), row(out, t), width, row(weights, t)[0] if address_of(weights) else 1.0)
    for j in range(1, k):
        _add(
            row(x, t * k + j),
            width,
            row(weights, t)[j] if address_of(weights) else 1.0,
            row(out, t),
        )


@inline
def _sum_squares(x: Floats, width: int, mean: float) -> float:
    squares = full(0, "f32", 1, LANES)
    for i in range(0, width, LANES):
        y = read(x, i, width, mean) - mean
        squares = fma(y, y, squares)
    return reduce_sum(squares)


@function
def _normalize(x: Floats, norm: NormArgs, head: int, out: Floats) -> None:
    width, mean = norm.width, 0.0
    if norm.centered:
        sums = full(0, "f32", 1, LANES)
        for i in range(0, width, LANES):
            sums += read(x, i, width, 0)
        mean = reduce_sum(sums) / width
    scale = 1 / math.sqrt(_sum_squares(x, width, mean) / width + norm.eps)
    for i in range(0, width, LANES):
        y = (read(x, i, width, 0) - mean) * scale * read(row(norm.weight, head), i, width, 0)
        if address_of(norm.bias):
            y += read(row(norm.bias, head), i, width, 0)
        write(out, i, width, y)


@kernel
def norm(t: int, x: Floats, params: NormArgs, heads: int, out: Floats) -> None:
    for head in range(heads):
        start = head * params.width
        _normalize(row(x, t) + start, params, head, row(out, t) + start)


@kernel
def add_norm(
    t: int, x: Floats, scale: float, residual: Floats, params: NormArgs, out: Floats
) -> None:
    _add(row(x, t), params.width, scale, row(residual, t))
    _normalize(row(residual, t), params, 0, row(out, t))


@kernel
def sum_squares(t: int, x: Floats, width: int, scale: float, out: Floats) -> None:
    row(out, t)[0] = _sum_squares(row(x, t), width, 0.0) * scale


@kernel
def norm_slice(t: int, mean_squares: Floats, norm: NormArgs, x: Floats) -> None:
    scale = 1 / math.sqrt(row(mean_squares, t)[0] + norm.eps)
    for i in range(0, norm.width, LANES):
        y = read(row(x, t), i, norm.width, 0) * scale * read(norm.weight, i, norm.width, 0)
        write(row(x, t), i, norm.width, y)


@kernel
def rescale(t: int, factor: Floats, width: int, x: Floats) -> None:
    copy(row(x, t), row(x, t), width, factor[0])


@inline
def _activation(x: Tile, activation: int) -> Tile:
    if activation == _SILU:
        return x * sigmoid(x)
    if activation == _GELU:
        return x * normal_cdf(x)
    if activation == _GELU_TANH:
        return x * sigmoid(fma(x * x, 0.044715, 1) * x * math.sqrt(8 / math.pi))
    if activation == _QUICK_GELU:
        return x * sigmoid(x * 1.702)
    if activation == _TANH:
        return soft_cap(x, 1.0)
    if activation == _RELU_SQUARED:
        return maximum(0, x) * x
    return maximum(0, x)


@kernel
def activate(
    t: int, x: Floats, activation: int, gated: int, limit: float, width: int, out: Floats
) -> None:
    for i in range(0, width, LANES):
        y = read(row(x, t), i, width, 0)
        y = _activation(minimum(limit, y) if limit else y, activation)
        if gated:
            up = read(row(x, t) + width, i, width, 0)
            y = y * (maximum(-limit, minimum(limit, up)) + 1 if limit else up)
        write(row(out, t), i, width, y)


@kernel
def sigmoid_gate(t: int, gate: Floats, width: int, x: Floats) -> None:
    for i in range(0, width, LANES):
        y = read(row(x, t), i, width, 0) * sigmoid(read(row(gate, t), i, width, 0))
        write(row(x, t), i, width, y)


@kernel
def angles(
    t: int,
    frequencies: Floats,
    n: int,
    slots: Ints,
    positions: Ints,
    offsets: Ints,
    axes: Ints,
    out: Floats,
) -> None:
    frequency, cos = row(frequencies, max(slots[t], 0)), row(out, t)
    for i in range(n):
        position = positions[t] + (row(offsets, t)[axes[i]] if address_of(axes) else 0)
        cos[i] = position * frequency[i]  # rounds to fp32, as the models were trained
        theta = cos[i]
        cos[i] = math.cos(theta) * frequency[n]
        cos[n + i] = math.sin(theta) * frequency[n]


@kernel
def scale_logits(t: int, logits: Floats, width: int, scale: float, cap: float) -> None:
    for i in range(0, width, LANES):
        y = read(row(logits, t), i, width, 0) * scale
        write(row(logits, t), i, width, soft_cap(y, cap) if cap else y)
