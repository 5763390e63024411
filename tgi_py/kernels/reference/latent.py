"""The arithmetic of latent attention, in fp32."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.latent import LatentOps, LatentParams
from tgi_py.kernels.reference.attention import cache_indices, rotate
from tgi_py.kernels.reference.storage import PlainCache, PlainExperts, PlainMatrix


class PlainLatentCache(NamedTuple):
    """One layer's latents and rotary keys, each as [blocks, block size, its size]."""

    latents: PlainCache
    keys: PlainCache

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [*self.latents.tensors, *self.keys.tensors]


class ReferenceLatentOps(LatentOps):
    """The latent attention of `ReferenceOps`."""

    device: torch.device
    kv_dtype: torch.dtype
    block_size: int

    def new_latent_cache(self, blocks: int, latent_size: int, rotary_size: int) -> PlainLatentCache:
        shapes = ((blocks, self.block_size, size) for size in (latent_size, rotary_size))
        return PlainLatentCache(*(PlainCache.empty(s, self.kv_dtype, self.device) for s in shapes))

    def pack_heads(self, weights: Tensor) -> PlainExperts:
        return PlainExperts([PlainMatrix(weight, None, self.device) for weight in weights])

    def head_linear(self, x: Tensor, stack: PlainExperts, out: Tensor) -> None:
        heads = zip(stack.experts, x.chunk(len(stack.experts), dim=1), strict=True)
        out.copy_(torch.cat([matrix.apply(head) for matrix, head in heads], dim=1))

    def latent_store(
        self,
        q_rotary: Tensor,
        kv: Tensor,
        latent: LatentParams,
        angles: Tensor,
        cache: PlainLatentCache,
        batch: Batch,
    ) -> None:
        latents, key = kv.float().split([latent.latent_size, latent.rotary_size], dim=1)
        heads = torch.cat([q_rotary.float(), key], dim=1).unflatten(1, (-1, latent.rotary_size))
        rotate(heads, angles, latent.paired)
        q_rotary.copy_(heads[:, :-1].flatten(1))
        real = batch.slots >= 0
        indices = cache_indices(batch, self.block_size, batch.slots[real], batch.positions[real])
        cache.latents.write(indices, latents[real])
        cache.keys.write(indices, heads[real, -1])

    def latent_attend(
        self,
        q_latent: Tensor,
        q_rotary: Tensor,
        latent: LatentParams,
        cache: PlainLatentCache,
        batch: Batch,
        out: Tensor,
    ) -> None:
        starts = batch.row_starts.tolist()
        for row, slot in enumerate(batch.row_slots.tolist()):
            if starts[row] == starts[row + 1]:
                continue
            tokens = slice(starts[row], starts[row + 1])
            positions = torch.arange(int(batch.row_lengths[row]), device=self.device)
            indices = cache_indices(batch, self.block_size, slot, positions)
            latents, keys = cache.latents.read(indices), cache.keys.read(indices)
            plain, rotated = (
                q[tokens].float().unflatten(1, (latent.heads, -1)) for q in (q_latent, q_rotary)
            )
            scores = (plain @ latents.T + rotated @ keys.T) * latent.scale  # [tokens, heads, keys]
            future = positions > batch.positions[tokens, None, None]
            out[tokens] = (scores.masked_fill(future, -math.inf).softmax(-1) @ latents).flatten(1)
