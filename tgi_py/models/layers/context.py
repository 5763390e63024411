"""The state that all layers share during one forward pass."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from tgi_py.kernels.batch import Batch, BatchShape
from tgi_py.kernels.encoder import Segments
from tgi_py.kernels.ops import KvCache, Ops
from tgi_py.models.buffers import Buffers, Scratch
from tgi_py.specs.layers.bidirectional import ROWS
from tgi_py.specs.positions import Rope


@dataclass(frozen=True, slots=True)
class ForwardContext:
    """One step's kernels, batch, buffers and caches."""

    ops: Ops
    batch: Batch
    buffers: Buffers
    angles: Mapping[Rope, Tensor]  # cos|sin [tokens, rotary dim], for each of the model's ropes
    kv_caches: Mapping[int, tuple[KvCache, int | None]]  # by layer, with its window; see `kv`
    states: Mapping[int, tuple[Tensor, ...]]  # by layer: [all states, *shape] for each shape
    tensor_parallel: bool
    segments: Mapping[str, Segments] = field(default_factory=dict)  # see `segments_of`
    # For a step that is a slice of longer segments: the Q|K|V of all of their tokens, already
    # projected, and where the slice starts in it.
    projected: tuple[Tensor, int] | None = None

    @classmethod
    def cacheless(
        cls,
        ops: Ops,
        buffers: Buffers,
        tokens: int,
        segments: Mapping[str, Segments],
        angles: Mapping[Rope, Tensor],
    ) -> "ForwardContext":
        """For bidirectional layers outside a step, as a vision tower's are: no slots, no LoRA."""
        unused = segments[ROWS].starts[:0]
        batch = Batch(BatchShape(tokens, 0, 0, 0, 0, 0), *[unused] * 8)  # type: ignore[arg-type]
        return cls(ops, batch, buffers, angles, {}, {}, tensor_parallel=False, segments=segments)

    def segments_of(self, name: str) -> Segments:
        """A division of the tokens for bidirectional attention. By default, the batch's rows."""
        shape = self.batch.shape
        rows = Segments(self.batch.row_starts, max(shape.short_tokens, shape.long_tokens))
        return self.segments[name] if self.segments else rows

    def scratch(self, needs: Iterable[Scratch]) -> list[Tensor]:
        """The buffers that a layer declared, with a row for each of this step's tokens."""
        return [self.buffers.view(scratch, self.batch.shape.tokens) for scratch in needs]

    def kv(self, layer: int) -> tuple[KvCache, Batch]:
        """A layer's paged cache, and the batch whose block table addresses it."""
        cache, window = self.kv_caches[layer]
        return cache, self.batch.for_window(window)

    def all_reduce(self, x: Tensor) -> None:
        """Sums `x` in place across the tensor-parallel shards, if there are several."""
        if self.tensor_parallel:
            self.ops.all_reduce(x)
