"""The CPU's cache for latent attention, and the launches of its kernels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.cpu import storage
from tgi_py.kernels.cpu.context_splits import ContextSplits, token_args
from tgi_py.kernels.cpu.launcher import Launcher
from tgi_py.kernels.cpu.library import load
from tgi_py.kernels.cpu.memory import Arena, lazy_zeros
from tgi_py.kernels.cpu.native import latent as native
from tgi_py.kernels.cpu.native import linear
from tgi_py.kernels.cpu.native.cache import NO_WINDOW, LayerArgs
from tgi_py.kernels.cpu.native.constants import BLOCK, SEGMENT, STRIP, TILE_ROWS
from tgi_py.kernels.cpu.target import CpuTarget
from tgi_py.kernels.latent import LatentOps, LatentParams


class CpuLatentCache:
    """One layer's latents and rotary keys, in the layout that `native.latent` describes."""

    def __init__(self, blocks: int, size: int, dtype: torch.dtype, target: CpuTarget) -> None:
        self.library = load(storage.latent_unit(dtype), target)
        self.blocks = lazy_zeros((blocks, BLOCK, size), dtype)
        self.scales = torch.empty(blocks, BLOCK, 2) if storage.is_scaled(dtype) else None
        self.max_value = storage.max_value(dtype)

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.blocks] if self.scales is None else [self.blocks, self.scales]


def _layer_args(latent: LatentParams, cache: CpuLatentCache) -> LayerArgs:
    size = latent.latent_size
    shape = 1, latent.heads, size, size + -size % BLOCK
    return LayerArgs(cache.blocks, cache.scales, *shape, latent.scale, NO_WINDOW, 0, None, 0, None)


class CpuLatentOps(LatentOps):
    """The latent attention of `CpuOps`. Only a model that has it gets its kernels compiled."""

    kv_dtype: torch.dtype
    threads: int
    target: CpuTarget
    _launch: Launcher
    _arena: Arena

    def new_latent_cache(self, blocks: int, latent_size: int, rotary_size: int) -> CpuLatentCache:
        return CpuLatentCache(blocks, latent_size + rotary_size, self.kv_dtype, self.target)

    def pack_heads(self, weights: Tensor) -> storage.CpuMatrix:
        return storage.pack(weights, len(weights), None, self.target, self._arena)

    def head_linear(self, x: Tensor, stack: storage.CpuMatrix, out: Tensor) -> None:
        self._launch(
            stack.library[linear.head_linear],
            stack.experts * -(-stack.outputs // STRIP),
            STRIP * stack.panels.depth,
            *(x, len(x), stack.panels, out),
            scratch=TILE_ROWS * STRIP,
        )

    def latent_store(
        self,
        q_rotary: Tensor,
        kv: Tensor,
        latent: LatentParams,
        angles: Tensor,
        cache: CpuLatentCache,
        batch: Batch,
    ) -> None:
        self._launch(
            cache.library[native.latent_store],
            len(kv),
            4 * (q_rotary.shape[1] + kv.shape[1]),
            *(q_rotary, kv, _layer_args(latent, cache), latent.rotary_size),
            *(token_args(len(kv), batch), angles, latent.paired, cache.max_value),
        )

    def latent_attend(
        self,
        q_latent: Tensor,
        q_rotary: Tensor,
        latent: LatentParams,
        cache: CpuLatentCache,
        batch: Batch,
        out: Tensor,
    ) -> None:
        count, layer = len(out), _layer_args(latent, cache)
        queries = math.lcm(latent.heads, native.QUERIES)  # a chunk's fill whole tasks
        chunk, tiles = queries // latent.heads, queries // native.QUERIES
        tasks = max(batch.shape.rows, -(-count * latent.heads // native.QUERIES))
        splits = ContextSplits(self._launch, self.threads, tasks, layer, batch, count)
        self._launch(
            cache.library[native.latent_attend],
            count * tiles * splits.count,
            SEGMENT * layer.size,
            *(q_latent, q_rotary, layer, latent.rotary_size, splits.tokens),
            *(chunk, splits.count, splits.saved, out),
            scratch=native.scratch_size(layer, latent.rotary_size),
        )
        splits.merge(cache.library, out)
