"""The causal depthwise convolution of the recurrent mixers."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import SHORT_ROW, Batch
from tgi_py.kernels.recurrent import ConvParams
from tgi_py.kernels.triton.rows import read_tile, row_groups, row_tiles

_LONG_TILE = 16  # tokens; at least taps - 1, so that only a row's first tile reads the ring
_CHANNEL_TILE = 128


@triton.jit
def _inputs(
    at: tl.tensor, valid: tl.tensor, CHANNELS: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """x, or B * x if `at` points into the B of B|C|x."""
    values = tl.load(at, valid, other=0).to(tl.float32)
    if GATED:
        values *= tl.load(at + 2 * CHANNELS, valid, other=0).to(tl.float32)
    return values


@triton.jit
def _causal_conv(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ring: tl.tensor,
    ring_stride: tl.tensor,
    tiles: tl.tensor,
    row_starts: tl.tensor,
    row_slots: tl.tensor,
    row_lengths: tl.tensor,
    state_table: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, offset = read_tile(tiles, tl.program_id(1))
    if row < 0:
        return
    start = tl.load(row_starts + row)
    count = tl.load(row_starts + row + 1) - start
    position = tl.load(row_lengths + row) - count
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    real = channel < CHANNELS
    ring += tl.load(state_table + tl.load(row_slots + row)).to(tl.int64) * ring_stride + channel
    x += start.to(tl.int64) * x_stride + channel

    t = offset + tl.arange(0, TOKENS)[:, None]
    valid = (t < count) & real
    y = tl.zeros((TOKENS, BLOCK), tl.float32)
    for back in tl.static_range(TAPS):
        source = t - back
        values = _inputs(x + source * x_stride, valid & (source >= 0), CHANNELS, GATED)
        if back > 0:
            earlier = valid & (source < 0) & (position + source >= 0)
            values += tl.load(ring + (position + source) % RING * CHANNELS, earlier, other=0)
        y += values * tl.load(weight + (TAPS - 1 - back) * CHANNELS + channel, real, other=0)
    if bias is not None:
        y += tl.load(bias + channel, real, other=0)
    if GATED:
        y *= tl.load(x + t * x_stride + CHANNELS, valid, other=0).to(tl.float32)
    else:
        y *= tl.sigmoid(y)
    tl.store(out + (start + t).to(tl.int64) * out_stride + channel, y, valid)

    if offset == 0:
        tl.debug_barrier()  # other threads have read what these overwrite
        for first in range(tl.maximum(count - RING, 0), count, TOKENS):
            kept = (first + t < count) & real
            latest = _inputs(x + (first + t) * x_stride, kept, CHANNELS, GATED)
            tl.store(ring + (position + first + t) % RING * CHANNELS, latest, kept)


def causal_conv(x: Tensor, conv: ConvParams, ring: Tensor, batch: Batch, out: Tensor) -> None:
    taps, channels = conv.weight.shape
    for rows in row_groups(batch.shape):
        tile = SHORT_ROW if rows.short else _LONG_TILE
        tiles = row_tiles(batch, rows, tile)
        _causal_conv[triton.cdiv(channels, _CHANNEL_TILE), len(tiles)](
            x,
            x.stride(0),
            conv.weight,
            conv.bias,
            ring,
            ring.stride(0),
            tiles,
            batch.row_starts,
            batch.row_slots,
            batch.row_lengths,
            batch.state_table,
            out,
            out.stride(0),
            CHANNELS=channels,
            TAPS=taps,
            RING=ring.shape[1],
            GATED=conv.gated,
            TOKENS=tile,
            BLOCK=_CHANNEL_TILE,
        )
