"""The storage of what a model's layers keep between steps: KV blocks and recurrent states."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from tgi_py.kernels.ops import KvCache, Ops
from tgi_py.specs.caches import (
    CacheCosts,
    CacheSpec,
    KvCacheSpec,
    LatentCacheSpec,
    PoolSizes,
    StateSpec,
)


class LayerCaches:
    """Each layer's paged KV cache or recurrent states, by the layer's index."""

    def __init__(self, specs: Sequence[CacheSpec | None], ops: Ops) -> None:
        self._specs, self._ops = specs, ops
        self.kv: dict[int, tuple[KvCache, int | None]] = {}  # each with its window
        self.states: dict[int, tuple[Tensor, ...]] = {}
        # [layers, entries, *shape]. Like layers share storage, so that a snapshot is a few copies.
        self._stacked_states: list[Tensor] = []

    def costs(self, max_length: int) -> CacheCosts:
        """As the back end really stores them."""

        def token_bytes(spec: KvCacheSpec) -> int:
            tensors = self._new_kv(spec, 1).tensors
            return sum(tensor.nbytes for tensor in tensors) // self._ops.block_size

        return CacheCosts.of(self._specs, token_bytes, max_length)

    def allocate(self, pools: PoolSizes) -> None:
        """Replaces all storage, freeing the old first. It is uninitialised."""
        self.kv.clear()
        self.states.clear()
        self._stacked_states.clear()
        layers_by_state: dict[StateSpec, list[int]] = defaultdict(list)
        for layer, spec in enumerate(self._specs):
            if isinstance(spec, StateSpec):
                layers_by_state[spec].append(layer)
            elif spec:
                num_blocks = pools.window_blocks.get(spec.window or 0, pools.blocks)
                self.kv[layer] = self._new_kv(spec, num_blocks), spec.window
        for spec, layers in layers_by_state.items():
            stacked = [self._new_states(len(layers), pools.states, *shape) for shape in spec.shapes]
            self._stacked_states += stacked
            for index, layer in enumerate(layers):
                self.states[layer] = tuple(tensor[index] for tensor in stacked)

    def copy_state(self, source: int, target: int) -> None:
        for stacked in self._stacked_states:
            stacked[:, target].copy_(stacked[:, source])

    def _new_kv(self, spec: KvCacheSpec, blocks: int) -> KvCache:
        if isinstance(spec, LatentCacheSpec):
            return self._ops.new_latent_cache(blocks, spec.latent_size, spec.rotary_size)
        return self._ops.new_cache(blocks, spec.kv_heads, spec.head_size)

    def _new_states(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self._ops.device)
