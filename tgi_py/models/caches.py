"""The storage of what a model's layers keep between steps: KV blocks and recurrent states."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tgi_py.kernels.ops import KvCache, Ops
from tgi_py.specs.caches import CacheSpec, KvCacheSpec, StateSpec


class LayerCaches:
    """Each layer's paged KV cache or recurrent states, by the layer's index."""

    def __init__(self, specs: Sequence[CacheSpec | None], ops: Ops) -> None:
        self._ops = ops
        self._kv_specs = {i: each for i, each in enumerate(specs) if isinstance(each, KvCacheSpec)}
        self._state_specs = {i: each for i, each in enumerate(specs) if isinstance(each, StateSpec)}
        self.kv: dict[int, tuple[KvCache, int | None]] = {}  # each with its window
        self.states: dict[int, tuple[Tensor, ...]] = {}
        self.block_bytes = sum(
            tensor.nbytes
            for spec in self._kv_specs.values()
            for tensor in self._new_kv(spec, 1).tensors
        )
        self.state_bytes = sum(spec.nbytes for spec in self._state_specs.values())

    def allocate_blocks(self, count: int) -> None:
        self.kv.clear()
        for layer, spec in self._kv_specs.items():
            self.kv[layer] = self._new_kv(spec, count), spec.window

    def allocate_states(self, count: int) -> None:
        """They are uninitialised: a row that starts at position 0 ignores its state."""
        self.states.clear()
        for layer, spec in self._state_specs.items():
            self.states[layer] = tuple(
                torch.empty(count, *shape, device=self._ops.device) for shape in spec.shapes
            )

    def _new_kv(self, spec: KvCacheSpec, blocks: int) -> KvCache:
        return self._ops.new_cache(blocks, spec.kv_heads, spec.head_size)
