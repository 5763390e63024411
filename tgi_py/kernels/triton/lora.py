"""Segmented LoRA: each row's tokens are shrunk by its adapter's A, then expanded by its B.

The kernels find an adapter in a table of addresses on the device. So adapters of any rank take
only their own memory, and come and go without a graph being captured again.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.operands import LoraPart
from tgi_py.kernels.triton.rows import all_rows, read_tile, row_tiles
from tgi_py.kernels.triton.runtime import TritonRuntime

_PARTS = tl.constexpr(3)
# A part's entry in the table. An absent part, gain or shift is 0.
_RANK, _START, _END, _A, _B, _GAIN, _SHIFT, _FIELDS = map(tl.constexpr, range(8))
_RANK_MULTIPLE = tl.constexpr(8)  # so that each row of B is aligned to 16 bytes
_SPLITS = tl.constexpr(4)  # split-K, or a single request would occupy only three programs
_TILE_TOKENS, _TILE_RANKS = tl.constexpr(16), tl.constexpr(16)


class Bank:
    """One linear layer's resident adapters, and the device table of their addresses."""

    def __init__(
        self, runtime: TritonRuntime, dtype: torch.dtype, adapter_slots: int, max_rank: int
    ) -> None:
        self._runtime = runtime
        self._dtype = dtype
        self._held: dict[int, list[Tensor]] = {}
        self.max_rank = max_rank + -max_rank % _TILE_RANKS.value
        with runtime.side_stream():
            shape = (adapter_slots, _PARTS.value, _FIELDS.value)
            self.table = torch.zeros(shape, dtype=torch.int64, device=runtime.device)

    def put(self, adapter_slot: int, parts: Sequence[LoraPart]) -> int:
        uploaded: list[Tensor] = []

        def upload(tensor: Tensor | None, dtype: torch.dtype) -> int:
            if tensor is None:
                return 0
            uploaded.append(tensor.to(dtype).contiguous().to(self._runtime.device, copy=True))
            return uploaded[-1].data_ptr()

        entries = torch.zeros(self.table.shape[1:], dtype=torch.int64)
        with self._runtime.side_stream():
            for entry, part in zip(entries, parts, strict=False):
                assert len(part.a) <= self.max_rank
                padding = -len(part.a) % _RANK_MULTIPLE.value
                a, b = F.pad(part.a, (0, 0, 0, padding)), F.pad(part.b, (0, padding))
                addresses = [upload(t, self._dtype) for t in (a, b)]
                addresses += [upload(t, torch.float32) for t in (part.gain, part.shift)]
                entry[:] = torch.tensor([len(a), part.start, part.start + len(b), *addresses])
            self.table[adapter_slot].copy_(entries)
        self._held[adapter_slot] = uploaded
        return sum(tensor.nbytes for tensor in uploaded)

    def clear(self, adapter_slot: int) -> None:
        if adapter_slot in self._held:
            with self._runtime.side_stream():
                self.table[adapter_slot].zero_()
            del self._held[adapter_slot]


@triton.jit
def _find_tokens(adapters: tl.tensor, row_starts: tl.tensor, tiles: tl.tensor) -> tl.tuple:
    """This program's adapter slot, or -1; its tokens as a column; and which of them are valid."""
    row, offset = read_tile(tiles, tl.program_id(0))
    first = tl.load(row_starts + row, row >= 0, other=0) + offset
    end = tl.load(row_starts + row + 1)
    token = first + tl.arange(0, _TILE_TOKENS)[:, None]
    return tl.load(adapters + first, row >= 0, other=-1), token.to(tl.int64), token < end


@triton.jit
def _pointer(field: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["adapters", "row_starts"])
def _shrink(
    x: tl.tensor,
    x_stride: tl.tensor,
    inputs: tl.tensor,
    shrunk: tl.tensor,
    table: tl.tensor,
    adapters: tl.tensor,
    row_starts: tl.tensor,
    tiles: tl.tensor,
    MAX_RANK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    adapter, token, valid = _find_tokens(adapters, row_starts, tiles)
    if adapter < 0:
        return
    part, split = tl.program_id(1), tl.program_id(2)
    entry = table + (adapter * _PARTS + part) * _FIELDS
    rank, a = tl.load(entry + _RANK).to(tl.int32), _pointer(entry + _A, x.dtype.element_ty)
    split_size = tl.cdiv(inputs, BLOCK_K * _SPLITS) * BLOCK_K
    shrunk += ((token * _PARTS + part) * _SPLITS + split) * MAX_RANK
    for first_rank in range(0, rank, _TILE_RANKS):
        r = first_rank + tl.arange(0, _TILE_RANKS)
        sums = tl.zeros([_TILE_TOKENS, _TILE_RANKS], tl.float32)
        for first in range(
            split * split_size, tl.minimum((split + 1) * split_size, inputs), BLOCK_K
        ):
            k = first + tl.arange(0, BLOCK_K)[None, :]
            tile = tl.load(x + token * x_stride + k, valid & (k < inputs), other=0)
            down = tl.load(a + r[:, None] * inputs + k, (r < rank)[:, None] & (k < inputs), other=0)
            sums = tl.dot(tile, tl.trans(down), sums, input_precision="ieee")
        tl.store(shrunk + r[None, :], sums, valid)


@triton.jit(do_not_specialize=["adapters", "row_starts"])
def _expand(
    out: tl.tensor,
    out_stride: tl.tensor,
    outputs: tl.tensor,
    shrunk: tl.tensor,
    table: tl.tensor,
    adapters: tl.tensor,
    row_starts: tl.tensor,
    tiles: tl.tensor,
    DTYPE: tl.constexpr,
    MAX_RANK: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    adapter, token, valid = _find_tokens(adapters, row_starts, tiles)
    if adapter < 0:
        return
    first = tl.program_id(1) * BLOCK_N
    n = first + tl.arange(0, BLOCK_N)
    out += token * out_stride + n[None, :]
    y = tl.load(out, valid & (n < outputs)[None, :], other=0).to(tl.float32)
    for part in range(_PARTS):
        entry = table + (adapter * _PARTS + part) * _FIELDS
        start, end = tl.load(entry + _START).to(tl.int32), tl.load(entry + _END).to(tl.int32)
        if (start < first + BLOCK_N) & (end > first):
            rank = tl.multiple_of(tl.load(entry + _RANK).to(tl.int32), _RANK_MULTIPLE)
            inside, column = (n >= start) & (n < end), n - start
            b = _pointer(entry + _B, DTYPE) + column[:, None] * rank
            for first_rank in range(0, rank, _TILE_RANKS):
                r = first_rank + tl.arange(0, _TILE_RANKS)[None, :]
                down = tl.zeros([_TILE_TOKENS, _TILE_RANKS], tl.float32)
                for split in tl.static_range(_SPLITS):
                    offset = ((token * _PARTS + part) * _SPLITS + split) * MAX_RANK + r
                    down += tl.load(shrunk + offset, valid, other=0)
                up = tl.load(b + r, inside[:, None] & (r < rank), other=0)
                y = tl.dot(down.to(DTYPE), tl.trans(up), y, input_precision="ieee")
            if tl.load(entry + _GAIN) != 0:
                y *= tl.load(_pointer(entry + _GAIN, tl.float32) + column, inside, other=1)[None, :]
            if tl.load(entry + _SHIFT) != 0:
                shift = tl.load(_pointer(entry + _SHIFT, tl.float32) + column, inside, other=0)
                y += shift[None, :]
    tl.store(out, y, valid & (n < outputs)[None, :])


def lora(x: Tensor, bank: Bank, batch: Batch, out: Tensor) -> None:
    (tokens, inputs), outputs = x.shape, out.shape[1]
    shrunk = torch.empty(tokens, _PARTS.value, _SPLITS.value, bank.max_rank, device=x.device)
    dtype = getattr(tl, str(x.dtype).removeprefix("torch."))
    tiles = row_tiles(batch, all_rows(batch.shape), _TILE_TOKENS.value)
    shared = (shrunk, bank.table, batch.adapters, batch.row_starts, tiles)
    _shrink[len(tiles), _PARTS.value, _SPLITS.value](
        x, x.stride(0), inputs, *shared, bank.max_rank, BLOCK_K=128, num_stages=4
    )
    _expand[len(tiles), triton.cdiv(outputs, 256)](
        out, out.stride(0), outputs, *shared, dtype, bank.max_rank, BLOCK_N=256, num_stages=1
    )
