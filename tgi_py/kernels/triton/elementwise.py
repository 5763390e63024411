"""Small kernels that treat each token by itself."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.specs.activation import Activation

_BLOCK = 1024


@triton.jit(do_not_specialize=["history_stride", "tokens"])
def _read_tokens(
    history: tl.tensor,
    history_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + token, token < tokens, other=-1).to(tl.int64)
    position = tl.load(positions + token, token < tokens, other=0)
    ids = tl.load(history + slot * history_stride + position, slot >= 0, other=0)
    tl.store(out + token, ids, token < tokens)


def read_tokens(batch: Batch, out: Tensor) -> None:
    history, tokens = batch.history, len(out)
    _read_tokens[(triton.cdiv(tokens, 128),)](
        history, history.stride(0), batch.slots, batch.positions, out, tokens, BLOCK=128
    )


@triton.jit(do_not_specialize=["num_rows", "index", "first"])
def _gather(
    x: tl.tensor,
    x_stride: tl.tensor,
    num_rows: tl.tensor,
    index: tl.tensor,
    first: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(index + token).to(tl.int64) - first
    exists = (source >= 0) & (source < num_rows)
    row = tl.load(x + source * x_stride + i, exists & (i < width), other=0)
    tl.store(out + token * out_stride + i, row.to(tl.float32) * scale, i < width)


def gather(x: Tensor, index: Tensor, out: Tensor, scale: float = 1.0, first: int = 0) -> None:
    """out[t] = scale * x[index[t] - first], or zeros if x has no such row."""
    tokens, width = out.shape
    _gather[tokens, triton.cdiv(width, _BLOCK)](
        x, x.stride(0), len(x), index, first, float(scale), out, out.stride(0), width, BLOCK=_BLOCK
    )


@triton.jit
def _activate(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x + token * x_stride + i, i < width, other=0).to(tl.float32)
    if limit is not None:
        y = tl.where(y > limit, limit, y)
    if KIND == "SILU":
        y *= tl.sigmoid(y)
    elif KIND == "GELU":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif KIND == "GELU_TANH":
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))  # (1 + tanh(z / 2)) / 2
    elif KIND == "QUICK_GELU":
        y *= tl.sigmoid(1.702 * y)
    elif KIND == "TANH":
        y = 2 * tl.sigmoid(2 * y) - 1
    elif KIND == "RELU_SQUARED":
        y = tl.where(y < 0, 0, y * y)
    else:
        tl.static_assert(KIND == "RELU")
        y = tl.where(y < 0, 0, y)
    if GATED:
        up = tl.load(x + token * x_stride + width + i, i < width, other=0).to(tl.float32)
        if limit is not None:
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        y *= up
    tl.store(out + token * out_stride + i, y, i < width)


def activate(x: Tensor, activation: Activation, out: Tensor, limit: float | None) -> None:
    (tokens, width), gated = out.shape, x.shape[1] != out.shape[1]
    _activate[tokens, triton.cdiv(width, _BLOCK)](
        x, x.stride(0), out, out.stride(0), width, limit, activation.name, gated, BLOCK=_BLOCK
    )


@triton.jit
def _sigmoid_gate(
    gate: tl.tensor,
    gate_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + token * gate_stride + i, i < width, other=0).to(tl.float32)
    y = tl.load(x + token * x_stride + i, i < width, other=0).to(tl.float32)
    tl.store(x + token * x_stride + i, y * tl.sigmoid(g), i < width)


def sigmoid_gate(gate: Tensor, x: Tensor) -> None:
    tokens, width = x.shape
    _sigmoid_gate[tokens, triton.cdiv(width, _BLOCK)](
        gate, gate.stride(0), x, x.stride(0), width, BLOCK=_BLOCK
    )


@triton.jit
def _angles(
    frequencies: tl.tensor,
    frequencies_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    offsets: tl.tensor,
    axes: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    ROTARY_PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, i = tl.program_id(0), tl.arange(0, BLOCK)
    row = frequencies + tl.maximum(tl.load(slots + token), 0) * frequencies_stride
    position = tl.load(positions + token)
    if axes is not None:
        position += tl.load(offsets + token * 3 + tl.load(axes + i, i < ROTARY_PAIRS, other=0))
    angle = position.to(tl.float32) * tl.load(row + i, i < ROTARY_PAIRS, other=0)
    amplitude = tl.load(row + ROTARY_PAIRS)
    tl.store(out + token * out_stride + i, tl.cos(angle) * amplitude, i < ROTARY_PAIRS)
    tl.store(
        out + token * out_stride + ROTARY_PAIRS + i, tl.sin(angle) * amplitude, i < ROTARY_PAIRS
    )


def angles(frequencies: Tensor, batch: Batch, out: Tensor, axes: Tensor | None) -> None:
    num_pairs = out.shape[1] // 2
    _angles[(len(out),)](
        frequencies,
        frequencies.stride(0),
        batch.slots,
        batch.positions,
        None if axes is None else batch.rope_offsets,
        axes,
        out,
        out.stride(0),
        ROTARY_PAIRS=num_pairs,
        BLOCK=triton.next_power_of_2(num_pairs),
        num_warps=2,
    )
