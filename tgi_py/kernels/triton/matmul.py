"""Matmuls: cuBLAS for dense weights, and a fused kernel for quantised weights and experts."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.triton.routing import ExpertGroups
from tgi_py.kernels.triton.runtime import TritonRuntime
from tgi_py.kernels.triton.tiles import FUSED_TOKENS
from tgi_py.kernels.triton.weights import STEP, TiledMatrix, load_weights

_MAX_SPLITS = 8
_MAX_DEQUANTIZED_ELEMENTS = 1 << 27  # at a time, which bounds the scratch memory


@triton.jit
def _find_tile(
    order: tl.tensor,
    counts: tl.tensor,
    experts: tl.tensor,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """Each expert's rows fill whole tiles. Returns this one's expert, and its rows or -1."""
    e = tl.arange(0, BLOCK_E)
    count = tl.load(counts + e, e < experts, other=0)
    tiles = tl.cdiv(count, BLOCK_M)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    m = (tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    valid = m < tl.sum(tl.where(e == expert, count, 0))
    return expert, tl.load(order + tl.sum(tl.where(earlier, count, 0)) + m, valid, other=-1)


@triton.jit
def _find_ungrouped_tile(
    routed: tl.tensor, rows: tl.tensor, TOP_K: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """For at most one tile of tokens, with a program for each row. Returns as `_find_tile` does.

    The first row that chose an expert computes all of its rows. The others get no expert: -1.
    """
    expert = tl.load(routed + tl.program_id(0))
    m = tl.full([BLOCK_M], -1, tl.int32)
    for j in tl.static_range(TOP_K):
        row = tl.arange(0, BLOCK_M) * TOP_K + j
        m = tl.where(tl.load(routed + row, row < rows, other=-1) == expert, row, m)
    return tl.where(tl.min(tl.where(m >= 0, m, rows)) == tl.program_id(0), expert, -1), m


@triton.jit(do_not_specialize=["rows", "splits", "experts"])
def _multiply(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    routed: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    experts: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    subscales: tl.tensor,
    suboffsets: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    SCALES: tl.constexpr,
    STEPS_PER_SCALE: tl.constexpr,
    THREAD_COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    FAN_OUT: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The weights are the left operand, so that a few tokens still fill a tensor core."""
    if routed is not None:
        expert, m = _find_ungrouped_tile(routed, rows, TOP_K, BLOCK_M)
        if expert < 0:
            return
    elif order is None:
        expert = tl.zeros([], tl.int32)
        m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        m = tl.where(m < rows, m, -1)
    else:
        expert, m = _find_tile(order, counts, experts, BLOCK_E, BLOCK_M)
        if expert >= experts:
            return
    m = m.to(tl.int64)[:, None]
    n, split = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(2)
    steps = tl.cdiv(width, STEP)
    split_steps = tl.cdiv(steps, splits)
    matrix = (codes, scales, zeros, table, outputs, steps, offsets, subscales, suboffsets)
    inputs = x + m // FAN_OUT * x_stride
    sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range(split * split_steps, tl.minimum((split + 1) * split_steps, steps)):
        k = step * STEP + tl.arange(0, STEP)[None, :]
        tile = tl.load(inputs + k, (m >= 0) & (k < width), other=0)
        weights = load_weights(
            matrix,
            expert,
            n % outputs,
            step,
            tile.dtype,
            CODE,
            BITS,
            ZERO,
            SCALES,
            STEPS_PER_SCALE,
            THREAD_COLUMNS,
            STEP,
        )
        sums = tl.dot(weights, tl.trans(tile), sums, input_precision="ieee")
        if CODE != "DENSE":
            # Dequantised weights lie in registers, and Triton 3.6 and 3.7 let the next step
            # overwrite them while this wgmma is in flight (triton-lang/triton#9433). They do wait
            # for a result that the loop uses, so multiply it by a 1 that they cannot fold away.
            sums *= tl.minimum(splits, 1).to(tl.float32)

    result, n = tl.trans(sums), n[None, :]
    if bias is not None:
        bias += expert * outputs
        result += tl.load(bias + n, n < tl.where(split == 0, outputs, 0), other=0).to(tl.float32)
    if splits > 1:
        tl.store(partials + (m * splits + split) * outputs + n, result, (m >= 0) & (n < outputs))
    else:
        tl.store(out + m * out_stride + n, result, (m >= 0) & (n < outputs))


@triton.jit(do_not_specialize=["splits"])
def _sum_parts(
    partials: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    outputs: tl.tensor,
    BLOCK_S: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    m, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros([BLOCK_N], tl.float32)
    for split in tl.static_range(BLOCK_S):
        valid = n < tl.where(split < splits, outputs, 0)
        total += tl.load(partials + (m * splits + split) * outputs + n, valid, other=0)
    tl.store(out + m * out_stride + n, total, n < outputs)


def multiply(
    runtime: TritonRuntime,
    x: Tensor,
    matrix: TiledMatrix,
    out: Tensor,
    groups: ExpertGroups | None = None,
) -> None:
    """The fused matmul. With few rows it uses split-K, and adds the partial sums in order."""
    rows, count = len(out), matrix.experts
    tile = runtime.tiles.matmul_tile(triton.cdiv(rows, count), x.dtype, groups is not None)
    tiles = min(rows, triton.cdiv(rows, tile.rows) + count - 1)
    panels = triton.cdiv(matrix.outputs, tile.columns)
    splits = runtime.splits(tiles * panels, min(_MAX_SPLITS, triton.cdiv(matrix.width, STEP)))
    partials = torch.empty(rows * splits * matrix.outputs if splits > 1 else 1, device=x.device)
    routed = order = counts = None
    if groups and groups.order is None:
        routed, tiles = groups.experts, rows
    elif groups:
        order, counts = groups.order, groups.counts
    _multiply[tiles, panels, splits](
        x,
        x.stride(0),
        out,
        out.stride(0),
        rows,
        matrix.bias,
        partials,
        splits,
        routed,
        order,
        counts,
        count,
        **matrix.arguments(),
        FAN_OUT=rows // len(x),
        TOP_K=0 if routed is None else routed.shape[1],
        BLOCK_E=triton.next_power_of_2(count),
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        _sum_parts[rows, triton.cdiv(matrix.outputs, 512)](
            partials, splits, out, out.stride(0), matrix.outputs, _MAX_SPLITS, 512
        )


@triton.jit(do_not_specialize=["ids", "first", "rows"])
def _dequantize(
    ids: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    subscales: tl.tensor,
    suboffsets: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    SCALES: tl.constexpr,
    STEPS_PER_SCALE: tl.constexpr,
    THREAD_COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    i, step = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1)
    n = first + i if ids is None else tl.load(ids + i, i < rows, other=0) - first
    exists = (n >= 0) & (n < outputs)
    matrix = (
        codes,
        scales,
        zeros,
        table,
        outputs,
        tl.num_programs(1),
        offsets,
        subscales,
        suboffsets,
    )
    weights = load_weights(
        matrix,
        tl.zeros([], tl.int32),
        tl.where(exists, n, 0),
        step,
        out.dtype.element_ty,
        CODE,
        BITS,
        ZERO,
        SCALES,
        STEPS_PER_SCALE,
        THREAD_COLUMNS,
        STEP,
    )
    i, k = i.to(tl.int64)[:, None], step * STEP + tl.arange(0, STEP)[None, :]
    values = tl.where(exists[:, None], weights * factor, 0.0)
    tl.store(out + i * out_stride + k, values, (i < rows) & (k < width))


def dequantize(
    matrix: TiledMatrix, out: Tensor, ids: Tensor | None = None, first: int = 0, scale: float = 1.0
) -> None:
    """Fills `out` with the matrix's rows from `first` on; or, given `ids`, as `Ops.lookup` does."""
    _dequantize[triton.cdiv(len(out), 32), triton.cdiv(matrix.width, STEP)](
        ids, first, len(out), float(scale), out, out.stride(0), **matrix.arguments(), BLOCK_N=32
    )


def multiply_dense(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if out.dtype == x.dtype and bias is not None:
        torch.addmm(bias, x, weight.T, out=out)
        return
    if out.dtype == x.dtype:
        torch.mm(x, weight.T, out=out)
    elif x.device.type == "cpu":  # under the interpreter, where torch has no `out_dtype`
        out.copy_(x.float() @ weight.float().T)
    else:
        torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
    if bias is not None:
        out.add_(bias)


def _padded(x: Tensor, matrix: TiledMatrix) -> Tensor:
    return F.pad(x, (0, 1)) if matrix.pads_inputs else x


def multiply_quantized(runtime: TritonRuntime, x: Tensor, matrix: TiledMatrix, out: Tensor) -> None:
    """The fused kernel for few tokens; else dequantises in pieces and calls cuBLAS."""
    if (columns := matrix.tensors.get("columns")) is not None:
        x = _padded(x, matrix).index_select(1, columns[0])
    if len(x) <= FUSED_TOKENS:
        multiply(runtime, x, matrix, out)
        return
    max_rows = _MAX_DEQUANTIZED_ELEMENTS // matrix.width // 128 * 128
    scratch = x.new_empty(min(max_rows, matrix.outputs), matrix.width)
    for first in range(0, matrix.outputs, max_rows):
        weight = scratch[: matrix.outputs - first]
        dequantize(matrix, weight, first=first)
        bias = None if matrix.bias is None else matrix.bias[first : first + max_rows]
        multiply_dense(x, weight, bias, out[:, first : first + max_rows])


def multiply_experts(
    runtime: TritonRuntime, x: Tensor, stack: TiledMatrix, groups: ExpertGroups, out: Tensor
) -> None:
    if (columns := stack.tensors.get("columns")) is not None:
        x = _padded(x, stack).repeat_interleave(len(out) // len(x), 0)
        x = x.gather(1, columns[groups.experts.flatten()].long())
    multiply(runtime, x, stack, out, groups)
