"""Weights in the layouts that cuBLAS and the fused kernels read."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.blocks import unpack
from tgi_py.kernels.operands import Blocks, Code, Quantized, Weight
from tgi_py.kernels.triton import blocks
from tgi_py.kernels.triton.blocks import load_blocks
from tgi_py.kernels.triton.runtime import TritonRuntime
from tgi_py.specs.block_formats import BlockFormat

STEP = 128  # columns that a kernel takes at a time
_KERNEL_TENSORS = ("codes", "scales", "zeros", "table", "offsets", "subscales", "suboffsets")
_UNPACKED_VALUES = 1 << 26  # of GGUF blocks at a time, which bounds the extra memory


def _copy(tensor: Tensor, runtime: TritonRuntime, dtype: torch.dtype | None = None) -> Tensor:
    """A device copy. It is converted there, which is faster than on the host."""
    moved = runtime.upload_weight(tensor)
    return moved.to(dtype or moved.dtype).contiguous()


class DenseMatrix:
    """An unquantised weight [outputs, inputs] and its bias, for cuBLAS."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, runtime: TritonRuntime, dtype: torch.dtype
    ) -> None:
        self.weight = _copy(weight, runtime, dtype)
        self.bias = None if bias is None else _copy(bias, runtime, dtype)
        self.outputs = len(weight)
        self.nbytes = self.weight.nbytes + (0 if self.bias is None else self.bias.nbytes)


@dataclass(frozen=True)
class TiledMatrix:
    """A quantised matrix, or a stack of experts of any kind.

    Each tensor is [experts, steps of columns, outputs, values in a step], so that a tile is one
    contiguous read. Scales and zeros have fewer steps where a group spans several.
    """

    code: Code | BlockFormat | None  # None is dense
    outputs: int
    width: int
    steps_per_scale: int
    thread_columns: int  # as in `_to_words`
    tensors: dict[str, Tensor]  # codes; and any of the other _KERNEL_TENSORS, and columns
    bias: Tensor | None = None
    pads_inputs: bool = False  # `columns` may name an input of zero, after the last

    @property
    def experts(self) -> int:
        return len(self.tensors["codes"])

    @property
    def nbytes(self) -> int:
        size = sum(tensor.nbytes for tensor in self.tensors.values())
        return size + (0 if self.bias is None else self.bias.nbytes)

    def arguments(self) -> dict[str, Any]:
        """What a kernel hands on to `load_weights`."""
        scales = self.tensors.get("subscales", self.tensors.get("scales"))
        form = self.code if isinstance(self.code, BlockFormat) else None
        return {name: self.tensors.get(name) for name in _KERNEL_TENSORS} | {
            "outputs": self.outputs,
            "width": self.width,
            "CODE": "BLOCKS" if form else self.code.name if self.code else "DENSE",
            "BITS": form.code_bits if form else 0,
            "ZERO": form.zero if form else 0,
            "SCALES": 1 if scales is None else scales.shape[-1],
            "STEPS_PER_SCALE": self.steps_per_scale,
            "THREAD_COLUMNS": self.thread_columns,
            "STEP": STEP,
        }


def _by_step(matrix: Tensor, step_size: int) -> Tensor:
    """[outputs, columns] as [steps, outputs, `step_size`], padded with zeros."""
    padded = F.pad(matrix, (0, -matrix.shape[1] % step_size))
    return padded.unflatten(1, (-1, step_size)).transpose(0, 1)


def _to_words(codes: Tensor, codes_per_byte: int, thread_columns: int) -> Tensor:
    """Reorders each step's codes, so that a thread of a tensor core finds its own in whole words.

    Four threads take `thread_columns` columns each, in turn. A thread's codes fill a quarter of
    the words: the even codes go in the low halves, and the odd codes in the high halves.
    """
    if codes_per_byte == 2:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1)
    steps, outputs = codes.shape[:2]
    by_thread = codes.reshape(steps, outputs, -1, 4, thread_columns).transpose(2, 3)
    halves = by_thread.reshape(steps, outputs, -1, 2 * codes_per_byte, 2).transpose(3, 4)
    if codes_per_byte == 2:
        halves = halves[..., 0::2] | halves[..., 1::2] << 4
    return halves.reshape(steps, outputs, -1).view(torch.int32)


def _tile_one(weight: Weight, runtime: TritonRuntime, dtype: torch.dtype) -> TiledMatrix:
    """One weight in the tiled layout, without the dimension for experts."""
    thread_columns = runtime.tiles.thread_columns
    if isinstance(weight, Tensor):
        codes = _by_step(_copy(weight, runtime, dtype), STEP)
        return TiledMatrix(None, len(weight), weight.shape[1], 1, thread_columns, {"codes": codes})
    if isinstance(weight, Blocks):
        return _tile_blocks(weight, runtime, dtype)
    codes_per_byte = 2 if weight.code in (Code.INT4, Code.TABLE4) else 1
    width = weight.codes.shape[1] * codes_per_byte
    codes = _by_step(_copy(weight.codes, runtime), STEP // codes_per_byte)
    tensors = {"codes": _to_words(codes, codes_per_byte, thread_columns)}

    group = weight.group if weight.group < width else width + -width % STEP
    run = math.gcd(group, STEP)  # columns that never straddle a group or a step
    steps_per_scale, repeats = (group // run, 1) if run == STEP else (1, group // run)
    for name, values in (("scales", weight.scales), ("zeros", weight.zeros)):
        if values is not None:
            by_run = _copy(values, runtime).repeat_interleave(repeats, 1)
            tensors[name] = _by_step(by_run, STEP // run)
    for name, values in (("table", weight.table), ("columns", weight.columns)):
        if values is not None:
            tensors[name] = _copy(values, runtime)
    return TiledMatrix(
        weight.code, len(weight.codes), width, steps_per_scale, thread_columns, tensors
    )


def _tile_block_rows(weight: Blocks, runtime: TritonRuntime, dtype: torch.dtype) -> TiledMatrix:
    form, fields = weight.format, unpack(weight)
    table = None if form.table is None else torch.tensor(form.table).float()
    if form.code_bits in (4, 8) and fields.offsets is None and fields.subscales is None:
        code = Code.INT8 if form.code_bits == 8 else Code.INT4 if table is None else Code.TABLE4
        codes = fields.codes
        codes = codes if code is Code.INT8 else codes[:, 0::2] | codes[:, 1::2] << 4
        plain = Quantized(code, codes, fields.scales, form.size, table=table)
        return _tile_one(plain, runtime, dtype)

    thread_columns, codes = runtime.tiles.thread_columns, _by_step(fields.codes, STEP)
    tensors = {"codes": blocks.to_words(codes, form.code_bits, thread_columns)}
    for name, values in fields._asdict().items():
        if name != "codes" and values is not None:
            columns = form.group if name.startswith("sub") else form.size
            tensors[name] = _by_step(values, max(STEP // columns, 1))
    if table is not None:
        tensors["table"] = _copy(table, runtime)
    return TiledMatrix(form, len(weight.data), weight.width, 1, thread_columns, tensors)


def _tile_blocks(weight: Blocks, runtime: TritonRuntime, dtype: torch.dtype) -> TiledMatrix:
    """The blocks are unpacked on the device. Formats that `Quantized` can hold take its kernels."""
    chunks = [
        _tile_block_rows(Blocks(weight.format, runtime.upload_weight(rows)), runtime, dtype)
        for rows in weight.data.split(max(1, _UNPACKED_VALUES // weight.width))
    ]
    tensors = {
        name: first if name == "table" else torch.cat([each.tensors[name] for each in chunks], 1)
        for name, first in chunks[0].tensors.items()
    }
    pads_inputs = False
    if (columns := weight.columns) is not None:
        pads_inputs = bool((columns < 0).any())
        tensors["columns"] = _copy(columns.where(columns >= 0, columns.max() + 1), runtime)
    return replace(chunks[0], outputs=len(weight.data), tensors=tensors, pads_inputs=pads_inputs)


def tile_weights(
    weights: Iterable[Weight],
    count: int,
    bias: Tensor | None,
    runtime: TritonRuntime,
    dtype: torch.dtype,
) -> TiledMatrix:
    """Copies `count` weights of one shape and format to the device, one at a time."""
    stacked: dict[str, Tensor] = {}
    for index, weight in enumerate(weights):
        tiled = _tile_one(weight, runtime, dtype)
        stacked = stacked or {
            name: t.new_empty(count, *t.shape) for name, t in tiled.tensors.items()
        }
        assert stacked.keys() == tiled.tensors.keys(), "experts differ in their format"
        for name, tensor in tiled.tensors.items():
            stacked[name][index] = tensor
    bias = None if bias is None else _copy(bias, runtime, dtype)
    return replace(tiled, tensors=stacked, bias=bias)


@triton.jit
def _unpack(words: tl.tensor, CODE: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Returns the 16 bits of each code's float, in order of thread. It works on two at a time.

    A code becomes a float by being ORed into a mantissa, as conversions are 4 times slower.
    """
    if CODE == "INT8":
        pairs = (tl.join(words, words >> 8) & 0x00FF00FF) ^ 0x64806480  # 1152 + code
    elif CODE == "FP8":
        pairs = tl.join(words, words >> 8)
        pairs = ((pairs & 0x00800080) << 8) | ((pairs & 0x007F007F) << 7)  # value / 256
    else:
        pairs = tl.join(tl.join(words, words >> 4), tl.join(words >> 8, words >> 12)) & 0x000F000F
        if CODE == "INT4":
            pairs |= 0x43004300 if tl.bfloat16 == HALF else 0x64006400  # 128 or 1024, + code
        pairs = pairs.permute(0, 1, 3, 2)
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))


@triton.jit
def _load_codes(
    matrix: tl.tuple,
    expert: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    DTYPE: tl.constexpr,
    CODE: tl.constexpr,
    SCALES: tl.constexpr,
    STEPS_PER_SCALE: tl.constexpr,
    THREAD_COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    codes, scales, zeros, table, outputs, steps, _, _, _ = matrix
    ROWS: tl.constexpr = n.shape[0]
    STEP_SIZE: tl.constexpr = (
        STEP if CODE == "DENSE" else 32 if CODE == "INT8" or CODE == "FP8" else 16
    )
    codes += (expert * steps + step).to(tl.int64) * outputs * STEP_SIZE
    weights = tl.load(codes + n[:, None] * STEP_SIZE + tl.arange(0, STEP_SIZE)[None, :])
    if CODE != "DENSE":
        HALF: tl.constexpr = DTYPE if CODE == "INT4" and tl.bfloat16 == DTYPE else tl.float16
        bits = _unpack(weights, CODE, HALF).reshape(
            ROWS, 4, STEP // 4 // THREAD_COLUMNS, THREAD_COLUMNS
        )
        bits = bits.permute(0, 2, 1, 3).reshape(ROWS, SCALES, STEP // SCALES)
        first = (
            (expert * tl.cdiv(steps, STEPS_PER_SCALE) + step // STEPS_PER_SCALE).to(tl.int64)
            * outputs
            * SCALES
        )
        runs = n[:, None, None] * SCALES + tl.arange(0, SCALES)[None, :, None]
        scale = tl.load(scales + first + runs).to(tl.float32)
        zero = 8.0 if CODE == "INT4" else 0.0
        if zeros is not None:
            zero = tl.load(zeros + first + runs).to(tl.float32)

        if CODE == "TABLE4":
            entries = tl.load(table + expert * 16 + tl.arange(0, 16))
            values = tl.gather(entries, bits.to(tl.int32).reshape(ROWS * STEP), 0)
            weights = (values.reshape(bits.shape) - zero) * scale
        elif CODE == "FP8":
            weights = (bits.to(HALF, bitcast=True).to(tl.float32) * 256 - zero) * scale
        else:
            zero += 1152 if CODE == "INT8" else 128 if tl.bfloat16 == HALF else 1024
            values = bits.to(HALF, bitcast=True) - tl.cast(zero, HALF)
            # INT4 is scaled in 16 bits, to keep up with memory. INT8's scales would underflow.
            weights = values * (scale.to(DTYPE) if CODE == "INT4" else scale)
        weights = weights.reshape(ROWS, STEP).to(DTYPE)
    return weights


@triton.jit
def load_weights(
    matrix: tl.tuple,
    expert: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    DTYPE: tl.constexpr,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    SCALES: tl.constexpr,
    STEPS_PER_SCALE: tl.constexpr,
    THREAD_COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """One step of the rows `n`, which must all exist, as [rows, STEP]."""
    if CODE == "BLOCKS":
        weights = load_blocks(matrix, expert, n, step, BITS, ZERO, SCALES, THREAD_COLUMNS, STEP)
    else:
        weights = _load_codes(
            matrix, expert, n, step, DTYPE, CODE, SCALES, STEPS_PER_SCALE, THREAD_COLUMNS, STEP
        )
    return weights.to(DTYPE)
