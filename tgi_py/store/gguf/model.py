"""A GGUF model's headers, over all its files, with lookups by layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tgi_py.store.gguf.metadata import Metadata

_MAX_LAYERS = 4096


@dataclass(frozen=True, slots=True)
class GgufModel:
    """The metadata and the tensors' shapes, from which the config and the names are derived."""

    metadata: Metadata
    shapes: Mapping[str, tuple[int, ...]]  # by GGUF's names
    factors: Mapping[str, Sequence[float]]  # the values of the tensors that scale RoPE

    @property
    def num_layers(self) -> int:
        """Without the multi-token prediction layers, which follow them."""
        count = self.metadata.integer(".block_count")
        count -= self.metadata.integer(".nextn_predict_layers", 0, minimum=0)
        if not 0 < count <= _MAX_LAYERS:
            raise self.metadata.bad(".block_count", f"1 to {_MAX_LAYERS} layers")
        return count

    def layers_with(self, tensor: str) -> list[bool]:
        return [f"blk.{layer}.{tensor}" in self.shapes for layer in range(self.num_layers)]

    def has(self, *tensors: str) -> bool:
        return any(any(self.layers_with(tensor)) for tensor in tensors)

    def size(self, key: str) -> int:
        """A size that may be listed by layer, with 0 for the layers that have no use for it."""
        sizes = set(self.metadata.by_layer(key, self.num_layers)) - {0}
        if len(sizes) > 1:
            raise self.metadata.unsupported(f"gives its layers different values of `{key[1:]}`")
        return max(sizes, default=0)

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.shapes:
            raise self.metadata.damaged(f"lacks the tensor {tensor}")
        return self.shapes[tensor]
