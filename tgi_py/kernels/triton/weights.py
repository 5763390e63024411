"""Weights in the layouts that cuBLAS and the fused kernels read."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.operands import Code, Weight

STEP = 128  # columns that a kernel takes at a time


def _copy(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Converted on the device, which is faster at it than the host."""
    moved = tensor.to(device, copy=True)
    return moved.to(dtype or moved.dtype).contiguous()


class DenseMatrix:
    """[outputs, inputs], for cuBLAS."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.weight = _copy(weight, device, dtype)
        self.bias = None if bias is None else _copy(bias, device, dtype)
        self.outputs = len(weight)
        self.nbytes = self.weight.nbytes + (0 if self.bias is None else self.bias.nbytes)


@dataclass(frozen=True)
class TiledMatrix:
    """A quantised matrix, or a stack of experts of any kind.

    Each tensor is [experts, steps of columns, outputs, the step's share], so that a tile is one
    contiguous read. Scales and zeros have fewer steps where a group spans several.
    """

    code: Code | None  # None is dense
    outputs: int
    width: int
    span: int  # the steps that share a scale
    tensors: dict[str, Tensor]  # codes; and any of scales, zeros, table and columns
    bias: Tensor | None = None

    @property
    def experts(self) -> int:
        return len(self.tensors["codes"])

    @property
    def nbytes(self) -> int:
        held = sum(tensor.nbytes for tensor in self.tensors.values())
        return held + (0 if self.bias is None else self.bias.nbytes)

    def arguments(self) -> dict[str, Any]:
        """What a kernel hands on to `load_weights`."""
        scales = self.tensors.get("scales")
        return {name: self.tensors.get(name) for name in ("codes", "scales", "zeros", "table")} | {
            "outputs": self.outputs,
            "width": self.width,
            "CODE": self.code.name if self.code else "DENSE",
            "SCALES": 1 if scales is None else scales.shape[-1],
            "SPAN": self.span,
            "STEP": STEP,
        }


def _by_step(matrix: Tensor, share: int) -> Tensor:
    padded = F.pad(matrix, (0, -matrix.shape[1] % share))
    return padded.unflatten(1, (-1, share)).transpose(0, 1)


def _tile_one(weight: Weight, device: torch.device, dtype: torch.dtype) -> TiledMatrix:
    """Without the dimension for experts."""
    if isinstance(weight, Tensor):
        codes = _by_step(_copy(weight, device, dtype), STEP)
        return TiledMatrix(None, len(weight), weight.shape[1], 1, {"codes": codes})
    each_byte = 2 if weight.code in (Code.INT4, Code.TABLE4) else 1
    width = weight.codes.shape[1] * each_byte
    group = weight.group if weight.group < width else width + -width % STEP
    run = math.gcd(group, STEP)  # columns that never straddle a group or a step
    tensors = {"codes": _by_step(_copy(weight.codes, device), STEP // each_byte)}
    for name, values in (("scales", weight.scales), ("zeros", weight.zeros)):
        if values is not None:
            repeated = _copy(values, device).repeat_interleave(
                1 if run == STEP else group // run, 1
            )
            tensors[name] = _by_step(repeated, STEP // run)
    for name, values in (("table", weight.table), ("columns", weight.columns)):
        if values is not None:
            tensors[name] = _copy(values, device)
    span = group // STEP if run == STEP else 1
    return TiledMatrix(weight.code, len(weight.codes), width, span, tensors)


def tile_weights(
    weights: Iterable[Weight],
    count: int,
    bias: Tensor | None,
    device: torch.device,
    dtype: torch.dtype,
) -> TiledMatrix:
    stacked: dict[str, Tensor] = {}
    for index, weight in enumerate(weights):
        one = _tile_one(weight, device, dtype)
        stacked = stacked or {name: t.new_empty(count, *t.shape) for name, t in one.tensors.items()}
        assert stacked.keys() == one.tensors.keys(), "experts differ in their format"
        for name, tensor in one.tensors.items():
            stacked[name][index] = tensor
    bias = None if bias is None else _copy(bias, device, torch.float32)
    return TiledMatrix(one.code, one.outputs, one.width, one.span, stacked, bias)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load_weights(
    matrix: tl.tuple,
    expert: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    CODE: tl.constexpr,
    SCALES: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """One step of the rows `n`, which must all exist, as [rows, STEP].

    A code becomes a float by taking its place in a mantissa, as conversions are 4 times slower.
    """
    codes, scales, zeros, table, outputs, steps = matrix
    ROWS: tl.constexpr = n.shape[0]
    SHARE: tl.constexpr = STEP // 2 if CODE == "INT4" or CODE == "TABLE4" else STEP
    codes += (expert * steps + step).to(tl.int64) * outputs * SHARE
    if CODE == "DENSE":
        weights = tl.load(codes + n[:, None] * STEP + tl.arange(0, STEP)[None, :])
    else:
        RUN: tl.constexpr = SHARE // SCALES
        runs = n[:, None, None] * SCALES + tl.arange(0, SCALES)[None, :, None]
        raw = tl.load(codes + runs * RUN + tl.arange(0, RUN)[None, None, :]).to(tl.int32)
        first = (expert * tl.cdiv(steps, SPAN) + step // SPAN).to(tl.int64) * outputs * SCALES
        scale = tl.load(scales + first + runs).to(tl.float32)
        if zeros is not None:
            zero = tl.load(zeros + first + runs).to(tl.float32)
        else:
            zero = 8.0 if CODE == "INT4" else 0.0

        if CODE == "INT4":
            pair = tl.join(raw << 19, raw << 15).reshape(ROWS, SCALES, 2 * RUN)
            values = _as_float((pair & 0x780000) | 0x41800000)  # 16 + code
            zero += 16.0
        elif CODE == "TABLE4":
            index = tl.join(raw & 15, raw >> 4).reshape(ROWS, SCALES, 2 * RUN)
            values = tl.load(table + expert * 16 + index)
        elif CODE == "INT8":
            values = _as_float((raw << 15) ^ 0x43C00000)  # 384 + code
            zero += 384.0
        else:
            values = _as_float(((raw & 128) << 24) | ((raw & 127) << 20)) * 2.0**120
        weights = (values * scale - zero * scale).reshape(ROWS, STEP)
    return weights
