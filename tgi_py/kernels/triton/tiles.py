"""Tile sizes by architecture. Nothing is autotuned, since that would stall a request.

This module does not import Triton, so that the self-check can read its thresholds on any host.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

# Tokens in a KV block. A tile of keys never spans two, so it is one contiguous read.
BLOCK_SIZE = 64
# With more tokens, it pays to dequantise a matrix once and hand it to cuBLAS.
FUSED_TOKENS = 256
# So many tokens fit the smallest tile of a matmul, so they need no grouping by expert.
UNGROUPED_TOKENS = 16


class TileConfig(NamedTuple):
    """A kernel's launch configuration: one program's tile of a matrix product."""

    rows: int  # queries, or tokens
    columns: int  # keys, or outputs
    warps: int
    stages: int


# fp32 has no tensor cores to feed, and larger tiles of it take minutes to compile.
_FP32 = TileConfig(16, 32, 4, 1)
_FP32_WIDE = TileConfig(16, 16, 8, 1)  # for attention with heads of more than 256


@dataclass(frozen=True)
class Architecture:
    """The tile sizes for one GPU architecture."""

    shared_memory: int  # bytes that one program may use
    thread_columns: int  # neighbouring weights that one thread feeds to a tensor core
    prefill: Mapping[int, TileConfig]  # by the largest head size that the tile serves
    decode: Mapping[int, TileConfig]
    latent: TileConfig  # of latent attention, whose heads are 512 + 64 wide
    matmul: tuple[TileConfig, ...]  # in order of rows
    experts: TileConfig | None = None  # larger than those, for experts that average more rows

    def attention_tile(
        self, head_size: int, group: int, dtype: torch.dtype, short: bool
    ) -> TileConfig:
        if dtype is torch.float32:
            return _FP32 if head_size <= 256 else _FP32_WIDE
        table = self.decode if short else self.prefill
        tile = table[min((size for size in table if size >= head_size), default=max(table))]
        # A group's heads share a tile, so that their keys are read once.
        return tile._replace(rows=max(tile.rows, min(1 << (group - 1).bit_length(), 32)))

    def latent_tile(self, heads: int, dtype: torch.dtype, short: bool) -> TileConfig:
        if dtype is torch.float32:
            return _FP32_WIDE
        return self.latent._replace(rows=16) if short and heads <= 16 else self.latent

    def matmul_tile(self, rows: int, dtype: torch.dtype, grouped: bool = False) -> TileConfig:
        if dtype is torch.float32:
            return _FP32
        if grouped and self.experts and rows > self.experts.rows:
            return self.experts
        return next((tile for tile in self.matmul if tile.rows >= rows), self.matmul[-1])


SM_80 = Architecture(
    shared_memory=166_912,
    thread_columns=4,
    prefill={
        64: TileConfig(128, 64, 4, 3),
        128: TileConfig(128, 32, 8, 3),
        256: TileConfig(64, 32, 4, 2),
        512: TileConfig(32, 32, 8, 2),
    },
    decode={
        128: TileConfig(16, 64, 4, 5),
        256: TileConfig(16, 32, 4, 5),
        512: TileConfig(16, 32, 8, 2),
    },
    latent=TileConfig(32, 32, 8, 3),
    matmul=(TileConfig(16, 64, 4, 4), TileConfig(64, 64, 4, 3)),
    experts=TileConfig(128, 128, 8, 2),
)
SM_89 = Architecture(
    shared_memory=101_376,
    thread_columns=4,
    prefill={
        64: TileConfig(128, 64, 4, 3),
        128: TileConfig(128, 32, 8, 3),
        256: TileConfig(64, 32, 4, 2),
        512: TileConfig(32, 16, 8, 2),
    },
    decode={
        128: TileConfig(16, 64, 4, 5),
        256: TileConfig(16, 32, 4, 5),
        512: TileConfig(16, 16, 8, 2),
    },
    latent=TileConfig(32, 16, 8, 3),
    matmul=(TileConfig(16, 64, 4, 4), TileConfig(64, 64, 4, 2)),
)
SM_90 = Architecture(
    shared_memory=232_448,
    thread_columns=2,
    prefill={
        64: TileConfig(128, 64, 8, 3),
        128: TileConfig(128, 64, 8, 3),
        256: TileConfig(128, 32, 8, 3),
        512: TileConfig(32, 32, 8, 3),
    },
    decode={
        128: TileConfig(16, 64, 4, 5),
        256: TileConfig(16, 32, 4, 5),
        512: TileConfig(16, 32, 8, 3),
    },
    latent=TileConfig(32, 32, 8, 3),
    matmul=(TileConfig(16, 64, 4, 4), TileConfig(64, 128, 8, 3)),
    experts=TileConfig(128, 128, 8, 3),
)


def architecture(capability: tuple[int, int]) -> Architecture:
    """The tiles for a compute capability. An unlisted one gets those of least shared memory."""
    return {(8, 0): SM_80, (9, 0): SM_90}.get(capability, SM_89)
