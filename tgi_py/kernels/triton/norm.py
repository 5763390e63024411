"""RMS norm and LayerNorm, fused with the residual sum before them."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.operands import NormParams


@triton.jit
def _norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    head_stride: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    i = tl.arange(0, BLOCK)
    valid, column = i < WIDTH, head * WIDTH + i
    gain = tl.load(weight + head * head_stride + i, valid, other=0)
    y = tl.load(x + token * x_stride + column, valid, other=0).to(tl.float32)
    if residual is not None:
        residual += token * residual_stride + column
        y = y * scale + tl.load(residual, valid, other=0).to(tl.float32)
    tl.debug_barrier()  # the results may overwrite what other threads read
    if residual is not None:
        tl.store(residual, y, valid)
        tl.debug_barrier()  # and `out` may be the residual
    if CENTERED:
        y = tl.where(valid, y - tl.sum(y) / WIDTH, 0)
    y *= tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * gain
    if bias is not None:
        y += tl.load(bias + head * head_stride + i, valid, other=0)
    tl.store(out + token * out_stride + column, y, valid)


def normalize(
    x: Tensor, norm: NormParams, out: Tensor, residual: Tensor | None = None, scale: float = 1.0
) -> None:
    """Normalises each row, or each head where the weight is narrower than `x`."""
    width = norm.weight.shape[-1]
    _norm[len(x), x.shape[1] // width](
        x,
        x.stride(0),
        residual,
        0 if residual is None else residual.stride(0),
        float(scale),
        norm.weight,
        norm.bias,
        norm.weight.stride(0) if norm.weight.dim() == 2 else 0,
        float(norm.eps),
        out,
        out.stride(0),
        CENTERED=norm.centered,
        **_row_sizes(width),
    )


@triton.jit
def _sum_squares(
    x: tl.tensor,
    x_stride: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    y = tl.load(x + token * x_stride + i, i < WIDTH, other=0).to(tl.float32)
    tl.store(out + token * out_stride, tl.sum(y * y) * scale)


@triton.jit
def _norm_slice(
    x: tl.tensor,
    x_stride: tl.tensor,
    mean_squares: tl.tensor,
    squares_stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    y = tl.load(x + token * x_stride + i, i < WIDTH, other=0).to(tl.float32)
    y *= tl.rsqrt(tl.load(mean_squares + token * squares_stride) + eps)
    y *= tl.load(weight + i, i < WIDTH, other=0)
    tl.debug_barrier()  # the results overwrite what other threads may read
    tl.store(x + token * x_stride + i, y, i < WIDTH)


def sum_squares(x: Tensor, scale: float, out: Tensor) -> None:
    _sum_squares[(len(x),)](
        x, x.stride(0), float(scale), out, out.stride(0), **_row_sizes(x.shape[1])
    )


def norm_slice(mean_squares: Tensor, norm: NormParams, x: Tensor) -> None:
    _norm_slice[(len(x),)](
        x,
        x.stride(0),
        mean_squares,
        mean_squares.stride(0),
        norm.weight,
        float(norm.eps),
        **_row_sizes(x.shape[1]),
    )


def _row_sizes(width: int) -> dict[str, int]:
    """The launch sizes of a kernel whose programs each hold a row of this width."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // 512))}
