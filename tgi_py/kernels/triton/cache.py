"""The KV cache's layout, and the kernel that applies RoPE and writes to the cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.operands import AttentionParams
from tgi_py.kernels.triton.tiles import BLOCK_SIZE

_HEADS_PER_PROGRAM = 8


class ByteFormat(NamedTuple):
    """An 8-bit type of KV cache. All fields are None for a wider cache."""

    name: str | None = None
    max_value: float | None = None
    unit: float | None = None  # `from_bytes` divides by it, so that fp16 holds scale times weight


# Converted by bit arithmetic, since sm_80 has no instructions for fp8.
BYTE_FORMATS = {
    torch.int8: ByteFormat("int8", 127.0, 128.0),
    torch.float8_e4m3fn: ByteFormat("e4m3", 448.0, 256.0),
    torch.float8_e5m2: ByteFormat("e5m2", 57344.0, 32768.0),
}


class TritonKvCache:
    """One layer's KV cache: [blocks, key heads then value heads, block size, head size].

    An 8-bit cache also has a scale for each token and head.
    """

    def __init__(
        self, blocks: int, kv_heads: int, head_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.format = BYTE_FORMATS.get(dtype, ByteFormat())
        shape = (blocks, 2 * kv_heads, BLOCK_SIZE)
        stored = torch.uint8 if self.format.name else dtype
        self.values = torch.empty(*shape, head_size, dtype=stored, device=device)
        self.scales = torch.empty(shape, device=device) if self.format.name else None

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.values] if self.scales is None else [self.values, self.scales]


@triton.jit
def to_bytes(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == "int8":
        codes = tl.floor(x + 128.5).to(tl.int32)
    else:
        # Give fp32 the small type's exponent bias, then round the mantissa to even.
        DROPPED: tl.constexpr = 20 if FORMAT == "e4m3" else 21
        REBIAS: tl.constexpr = 2.0**-120 if FORMAT == "e4m3" else 2.0**-112
        bits = (tl.abs(x) * REBIAS).to(tl.int32, bitcast=True)
        codes = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
        codes |= tl.where(x < 0, 128, 0)
    return codes.to(tl.uint8)


@triton.jit
def from_bytes(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The codes' values in fp16, divided by `ByteFormat.unit`."""
    bits = codes.to(tl.uint16)
    if FORMAT == "int8":
        x = (bits | 0x4800).to(tl.float16, bitcast=True) - 9.0  # 8 + code / 128
    elif FORMAT == "e4m3":
        x = (((bits & 128) << 8) | ((bits & 127) << 7)).to(tl.float16, bitcast=True)
    else:
        x = (bits << 8).to(tl.float16, bitcast=True) * 2.0**-15
    return x


@triton.jit
def _load_clipped(pointers: tl.tensor, mask: tl.tensor, clip: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, mask, other=0).to(tl.float32)
    if clip is not None:
        x = tl.clamp(x, -clip, clip)
    return x


@triton.jit(do_not_specialize=["table_stride"])
def _rope_store(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    angles: tl.tensor,
    angles_stride: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    clip: tl.tensor,
    SCALING: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY_PAIRS: tl.constexpr,
    PAIRED: tl.constexpr,
    FORMAT: tl.constexpr,
    MAX_VALUE: tl.constexpr,
    UNIT: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    if slot < 0:
        return
    position = tl.load(positions + token)
    page = tl.load(block_table + slot * table_stride + position // PAGE).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    valid = head < HEADS + 2 * KV_HEADS
    row = qkv + token * qkv_stride + head * SIZE
    x = _load_clipped(row + d, valid & (d < SIZE), clip)

    if angles is not None:
        if PAIRED:
            partner, angle, is_first = d ^ 1, d // 2, d % 2 == 0
        else:
            partner, angle, is_first = (
                (d + ROTARY_PAIRS) % (2 * ROTARY_PAIRS),
                d % ROTARY_PAIRS,
                d < ROTARY_PAIRS,
            )
        rotated = (head < HEADS + KV_HEADS) & (d < 2 * ROTARY_PAIRS)
        other = _load_clipped(row + partner, rotated, clip)
        cos = tl.load(angles + token * angles_stride + angle, d < 2 * ROTARY_PAIRS, other=0)
        sin = tl.load(
            angles + token * angles_stride + ROTARY_PAIRS + angle, d < 2 * ROTARY_PAIRS, other=0
        )
        x = tl.where(rotated, x * cos + other * tl.where(is_first, -sin, sin), x)

    if SCALING is not None:
        periods = (position + SCALING[2]) // SCALING[1]
        x = tl.where(head < HEADS, x * (1 + SCALING[0] * tl.log(1.0 + periods)), x)

    tl.debug_barrier()  # Q changes in place, and other threads read it
    tl.store(row + d, x, (head < HEADS) & (d < SIZE))

    is_kv = valid & (head >= HEADS)
    index = (page * (2 * KV_HEADS) + head - HEADS) * PAGE + position % PAGE
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-30) / MAX_VALUE
        tl.store(scales + index, scale * UNIT, is_kv)
        x = to_bytes(tl.clamp(x / scale, -MAX_VALUE, MAX_VALUE), FORMAT)
    tl.store(values + index * SIZE + d, x, is_kv & (d < SIZE))


def rope_store(
    qkv: Tensor,
    attention: AttentionParams,
    angles: Tensor | None,
    cache: TritonKvCache,
    batch: Batch,
) -> None:
    all_heads, scaling = qkv.shape[1] // attention.head_size, attention.query_scaling
    _rope_store[len(qkv), triton.cdiv(all_heads, _HEADS_PER_PROGRAM)](
        qkv,
        qkv.stride(0),
        angles,
        0 if angles is None else angles.stride(0),
        cache.values,
        cache.scales,
        batch.slots,
        batch.positions,
        batch.block_table,
        batch.block_table.stride(0),
        None if attention.clip is None else float(attention.clip),
        SCALING=scaling and (scaling.beta, scaling.period, scaling.offset),
        HEADS=attention.heads,
        KV_HEADS=(all_heads - attention.heads) // 2,
        SIZE=attention.head_size,
        ROTARY_PAIRS=0 if angles is None else angles.shape[1] // 2,
        PAIRED=attention.paired,
        FORMAT=cache.format.name,
        MAX_VALUE=cache.format.max_value,
        UNIT=cache.format.unit,
        PAGE=BLOCK_SIZE,
        BLOCK_H=_HEADS_PER_PROGRAM,
        BLOCK_D=triton.next_power_of_2(attention.head_size),
    )
