"""Latent attention: its cache, the write to it, and flash attention over it.

All heads share each token's latent, which is both the key and the value. So a program reads a tile
of latents once, and uses it in both products for a tile of (token, head) pairs.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.latent import LatentOps, LatentParams
from tgi_py.kernels.triton.cache import BYTE_FORMATS, ByteFormat, from_bytes, to_bytes
from tgi_py.kernels.triton.rows import row_groups
from tgi_py.kernels.triton.runtime import TritonRuntime
from tgi_py.kernels.triton.splits import LOG2_E, LOWEST, Tiling, WorkList, partial_index, read_work
from tgi_py.kernels.triton.tiles import BLOCK_SIZE

_SHARES_PER_SM = 2  # of the keys; a multiprocessor runs one of these programs at a time


class TritonLatentCache:
    """One layer's cache: [blocks, block size, latent size + rotary size].

    An 8-bit cache also has scales, as [blocks, the latents' then the rotary keys', block size].
    """

    def __init__(self, blocks: int, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.format = BYTE_FORMATS.get(dtype, ByteFormat())
        stored = torch.uint8 if self.format.name else dtype
        self.values = torch.empty(blocks, BLOCK_SIZE, size, dtype=stored, device=device)
        self.scales = (
            torch.empty(blocks, 2, BLOCK_SIZE, device=device) if self.format.name else None
        )

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.values] if self.scales is None else [self.values, self.scales]


class DenseHeads:
    """A matrix for each head, as [heads, outputs, inputs]. cuBLAS multiplies them as one batch."""

    def __init__(self, weights: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        self.weights = torch.empty(weights.shape, dtype=dtype, device=device).copy_(weights)
        self.outputs, self.nbytes = weights.shape[1], self.weights.nbytes

    def multiply(self, x: Tensor, out: Tensor) -> None:
        x, out = (each.unflatten(1, (len(self.weights), -1)).transpose(0, 1) for each in (x, out))
        torch.bmm(x, self.weights.mT, out=out)


@triton.jit
def _rotated(
    heads: tl.tensor,
    valid: tl.tensor,
    angles: tl.tensor,
    d: tl.tensor,
    ROTARY: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """The dimensions `d` of the heads at these pointers, after RoPE."""
    PAIRS: tl.constexpr = ROTARY // 2
    if PAIRED:
        partner, angle, is_first = d ^ 1, d // 2, d % 2 == 0
    else:
        partner, angle, is_first = (d + PAIRS) % ROTARY, d % PAIRS, d < PAIRS
    x = tl.load(heads + d, valid, other=0).to(tl.float32)
    other = tl.load(heads + partner, valid, other=0).to(tl.float32)
    cos = tl.load(angles + angle, d < ROTARY, other=0)
    sin = tl.load(angles + PAIRS + angle, d < ROTARY, other=0)
    return x * cos + other * tl.where(is_first, -sin, sin)


@triton.jit
def _quantized(
    x: tl.tensor,
    scale_at: tl.tensor,
    FORMAT: tl.constexpr,
    MAX_VALUE: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-30) / MAX_VALUE
    tl.store(scale_at, scale * UNIT)
    return to_bytes(tl.clamp(x / scale, -MAX_VALUE, MAX_VALUE), FORMAT)


@triton.jit(do_not_specialize=["table_stride"])
def _latent_store(
    q: tl.tensor,
    q_stride: tl.tensor,
    kv: tl.tensor,
    kv_stride: tl.tensor,
    angles: tl.tensor,
    angles_stride: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRED: tl.constexpr,
    FORMAT: tl.constexpr,
    MAX_VALUE: tl.constexpr,
    UNIT: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    if slot < 0:
        return
    angles += token * angles_stride
    head, d, r = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_L), tl.arange(0, BLOCK_R)
    heads, valid = q + token * q_stride + head * ROTARY, (head < HEADS) & (r < ROTARY)[None, :]
    queries = _rotated(heads, valid, angles, r[None, :], ROTARY, PAIRED)
    tl.debug_barrier()  # Q changes in place, and other threads read it
    tl.store(heads + r[None, :], queries, valid)

    position = tl.load(positions + token)
    page = tl.load(block_table + slot * table_stride + position // PAGE).to(tl.int64)
    kv += token * kv_stride
    latent = tl.load(kv + d, d < LATENT, other=0).to(tl.float32)
    key = _rotated(kv + LATENT, r < ROTARY, angles, r, ROTARY, PAIRED)
    if scales is not None:
        scales += page * (2 * PAGE) + position % PAGE
        latent = _quantized(latent, scales, FORMAT, MAX_VALUE, UNIT)
        key = _quantized(key, scales + PAGE, FORMAT, MAX_VALUE, UNIT)
    values += (page * PAGE + position % PAGE) * (LATENT + ROTARY)
    tl.store(values + d, latent, d < LATENT)
    tl.store(values + LATENT + r, key, r < ROTARY)


@triton.jit(do_not_specialize=["table_stride"])
def _latent_attend(
    q_latent: tl.tensor,
    latent_stride: tl.tensor,
    q_rotary: tl.tensor,
    rotary_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    row_starts: tl.tensor,
    row_slots: tl.tensor,
    row_lengths: tl.tensor,
    work: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    FORMAT: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    row, first_pair, start, end, _part, slot = read_work(work)
    if row < 0:
        return
    first_token = tl.load(row_starts + row)
    count = tl.load(row_starts + row + 1) - first_token
    num_computed = tl.load(row_lengths + row) - count
    pages = block_table + tl.load(row_slots + row) * table_stride

    pair, n = first_pair + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    d, r = tl.arange(0, BLOCK_L)[None, :], tl.arange(0, BLOCK_R)[None, :]
    token, head = pair // HEADS, pair % HEADS
    real, index = (token < count)[:, None], (first_token + token).to(tl.int64)
    q_latent += (index * latent_stride + head * LATENT)[:, None]
    q_rotary += (index * rotary_stride + head * ROTARY)[:, None]
    q = tl.load(q_latent + d, real & (d < LATENT), other=0)
    rotated = tl.load(q_rotary + r, real & (r < ROTARY), other=0)
    if FORMAT is not None and q.dtype == tl.bfloat16:
        q, rotated = q.to(tl.float16), rotated.to(tl.float16)  # the type that `from_bytes` gives

    sums, total = tl.zeros([BLOCK_M, BLOCK_L], tl.float32), tl.zeros([BLOCK_M], tl.float32)
    max_score = total + LOWEST
    for first in range(start, end, BLOCK_N):
        page = tl.load(pages + first // PAGE).to(tl.int64)
        offset = tl.multiple_of(first % PAGE, BLOCK_N)
        # What lies past the end may be NaN, which a weight of 0 would not remove.
        written = first + n < end
        tile = values + (page * PAGE + offset) * (LATENT + ROTARY) + n[:, None] * (LATENT + ROTARY)
        latents = tl.load(tile + d, written[:, None] & (d < LATENT), other=0)
        keys = tl.load(tile + LATENT + r, written[:, None] & (r < ROTARY), other=0)
        if FORMAT is not None:
            latents, keys = from_bytes(latents, FORMAT), from_bytes(keys, FORMAT)
        latents, keys = latents.to(q.dtype), keys.to(q.dtype)

        scores = tl.dot(rotated, tl.trans(keys), input_precision="ieee")
        if FORMAT is None:
            scores = tl.dot(q, tl.trans(latents), scores, input_precision="ieee")
        else:
            page_scales = scales + page * (2 * PAGE) + offset + n
            latent_scales = tl.load(page_scales, written, other=0)[None, :]
            scores *= tl.load(page_scales + PAGE, written, other=0)[None, :]
            scores += tl.dot(q, tl.trans(latents), input_precision="ieee") * latent_scales
        visible = (num_computed + token)[:, None] >= (first + n)[None, :]
        scores = tl.where(visible, scores * (scale * LOG2_E), float("-inf"))

        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(max_score - new_max)
        total = total * rescale + tl.sum(weights, 1)
        if FORMAT is not None:
            weights *= latent_scales
        sums = tl.dot(weights.to(q.dtype), latents, sums * rescale[:, None], input_precision="ieee")
        max_score = new_max

    total = tl.maximum(total, 1e-30)  # a part may hold no key that a query sees
    result = sums * (1 / total)[:, None]
    if slot >= 0:
        partial = partial_index(slot, tl.arange(0, BLOCK_M), BLOCK_M)
        tl.store(partials + partial[:, None] * LATENT + d, result, real & (d < LATENT))
        tl.store(partial_lse + partial, max_score + tl.log2(total), token < count)
    else:
        out_offsets = (index * out_stride + head * LATENT)[:, None]
        tl.store(out + out_offsets + d, result, real & (d < LATENT))


def _sizes(latent: LatentParams, cache: TritonLatentCache) -> dict[str, int | str | None]:
    """The constants that both kernels take."""
    return {
        "HEADS": latent.heads,
        "LATENT": latent.latent_size,
        "ROTARY": latent.rotary_size,
        "FORMAT": cache.format.name,
        "PAGE": BLOCK_SIZE,
        "BLOCK_L": max(16, triton.next_power_of_2(latent.latent_size)),
        "BLOCK_R": max(16, triton.next_power_of_2(latent.rotary_size)),
    }


class TritonLatentOps(LatentOps):
    """The latent attention of `TritonOps`."""

    runtime: TritonRuntime
    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype

    def new_latent_cache(
        self, blocks: int, latent_size: int, rotary_size: int
    ) -> TritonLatentCache:
        return TritonLatentCache(blocks, latent_size + rotary_size, self.kv_dtype, self.device)

    def pack_heads(self, weights: Tensor) -> DenseHeads:
        return DenseHeads(weights, self.device, self.dtype)

    def head_linear(self, x: Tensor, stack: DenseHeads, out: Tensor) -> None:
        if self.runtime.warming_up:
            self.runtime.note_matmul(
                (DenseHeads, stack.weights.shape, x.stride(0), out.stride(0)),
                range(1, len(x) + 1),
                lambda num_rows: stack.multiply(x[:num_rows], out[:num_rows]),
            )
        stack.multiply(x, out)

    def latent_store(
        self,
        q_rotary: Tensor,
        kv: Tensor,
        latent: LatentParams,
        angles: Tensor,
        cache: TritonLatentCache,
        batch: Batch,
    ) -> None:
        _latent_store[(len(kv),)](
            *(each for rows in (q_rotary, kv, angles) for each in (rows, rows.stride(0))),
            cache.values,
            cache.scales,
            batch.slots,
            batch.positions,
            batch.block_table,
            batch.block_table.stride(0),
            PAIRED=latent.paired,
            MAX_VALUE=cache.format.max_value,
            UNIT=cache.format.unit,
            BLOCK_H=triton.next_power_of_2(latent.heads),
            **_sizes(latent, cache),
        )

    def latent_attend(
        self,
        q_latent: Tensor,
        q_rotary: Tensor,
        latent: LatentParams,
        cache: TritonLatentCache,
        batch: Batch,
        out: Tensor,
    ) -> None:
        for rows in row_groups(batch.shape):
            tile = self.runtime.tiles.latent_tile(latent.heads, out.dtype, rows.short)
            tiling = Tiling(rows, tile, latent.heads, 1, self.runtime.num_sms * _SHARES_PER_SM)
            work_list = WorkList(batch, tiling, latent.latent_size)
            _latent_attend[work_list.grid](
                *(each for heads in (q_latent, q_rotary, out) for each in (heads, heads.stride(0))),
                cache.values,
                cache.scales,
                batch.block_table,
                batch.block_table.stride(0),
                batch.row_starts,
                batch.row_slots,
                batch.row_lengths,
                work_list.work,
                work_list.partials,
                work_list.partial_lse,
                float(latent.scale),
                BLOCK_M=tile.rows,
                BLOCK_N=tile.columns,
                num_warps=tile.warps,
                num_stages=tile.stages,
                **_sizes(latent, cache),
            )
            work_list.merge(out)
