"""Tile sizes by architecture. Nothing is autotuned, since that would stall a request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton

# Tokens in a KV block. A tile of keys never spans two, so it is one contiguous read.
BLOCK_SIZE = 64
# With more tokens, it pays to dequantise a matrix once and hand it to cuBLAS.
FUSED_TOKENS = 256


class Tile(NamedTuple):
    """One program's share of a matrix product."""

    rows: int  # queries, or tokens
    columns: int  # keys, or outputs
    warps: int
    stages: int


# fp32 has no tensor cores to feed, and larger tiles of it take minutes to compile.
_FP32 = Tile(16, 32, 4, 1)


@dataclass(frozen=True)
class Architecture:
    shared_memory: int  # bytes that one program may use
    held_columns: int  # neighbouring weights that Triton gives one thread of a tensor core
    prefill: Mapping[int, Tile]  # by the largest head size that the tile serves
    decode: Mapping[int, Tile]
    matmul: tuple[Tile, ...]  # in order of rows

    def attention_tile(self, head_size: int, group: int, dtype: torch.dtype, short: bool) -> Tile:
        if dtype is torch.float32:
            return _FP32
        table = self.decode if short else self.prefill
        tile = table[min((size for size in table if size >= head_size), default=max(table))]
        # A group's heads share a tile, so that their keys are read once.
        return tile._replace(rows=max(tile.rows, min(triton.next_power_of_2(group), 32)))

    def matmul_tile(self, rows: int, dtype: torch.dtype) -> Tile:
        if dtype is torch.float32:
            return _FP32
        return next((tile for tile in self.matmul if tile.rows >= rows), self.matmul[-1])


SM_80 = Architecture(
    shared_memory=166_912,
    held_columns=4,
    prefill={64: Tile(128, 64, 4, 3), 128: Tile(128, 32, 8, 3), 256: Tile(64, 32, 4, 2)},
    decode={128: Tile(16, 64, 4, 3), 256: Tile(16, 32, 4, 3)},
    matmul=(Tile(16, 64, 4, 4), Tile(64, 64, 4, 3)),
)
SM_89 = Architecture(
    shared_memory=101_376,
    held_columns=4,
    prefill={64: Tile(128, 64, 4, 3), 128: Tile(128, 32, 8, 3), 256: Tile(64, 32, 4, 2)},
    decode={128: Tile(16, 64, 4, 3), 256: Tile(16, 32, 4, 3)},
    matmul=(Tile(16, 64, 4, 4), Tile(64, 64, 4, 2)),
)
SM_90 = Architecture(
    shared_memory=232_448,
    held_columns=2,
    prefill={64: Tile(128, 64, 8, 3), 128: Tile(128, 64, 8, 3), 256: Tile(128, 32, 8, 3)},
    decode={128: Tile(16, 64, 4, 3), 256: Tile(16, 32, 4, 3)},
    matmul=(Tile(16, 64, 4, 4), Tile(64, 128, 8, 3)),
)


def architecture(capability: tuple[int, int]) -> Architecture:
    """Any other GPU gets the tiles that need the least shared memory."""
    return {(8, 0): SM_80, (9, 0): SM_90}.get(capability, SM_89)
