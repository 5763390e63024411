"""The text model that serves every family, decoder or encoder, on every back end."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Ops
from tgi_py.models.buffers import Buffers
from tgi_py.models.caches import LayerCaches
from tgi_py.models.embedding import Embedding
from tgi_py.models.head import LanguageHead
from tgi_py.models.layers.base import LoadedWeights, loaded_bytes
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.rotary import Rotary
from tgi_py.models.mtp import MtpHead
from tgi_py.models.pooler import Pooler
from tgi_py.models.stack import Stack
from tgi_py.models.traffic import WeightTraffic
from tgi_py.models.vision.job import EncodeJob
from tgi_py.models.vision.tower import VisionTower
from tgi_py.protocol.media import ImagePixels
from tgi_py.protocol.step import Admit
from tgi_py.specs.caches import CacheCosts, PoolSizes
from tgi_py.specs.layout import Layout
from tgi_py.specs.pieces import Piece
from tgi_py.specs.pooling import TaskKind
from tgi_py.specs.spec import DecoderSpec
from tgi_py.weights.linear import WeightReader


class Decoder:
    """A `LoadedModel`: the embedding, the layers, and an LM head or a pooler; or one shard's.

    `loaded` has what the loader packed for each piece of the layout.
    """

    paged = True
    mtp: MtpHead | None = None  # on rank 0, if the spec has one; only speculation runs it

    def __init__(
        self,
        spec: DecoderSpec,
        layout: Layout,
        loaded: Mapping[Piece, Any],
        reader: WeightReader,
        ops: Ops,
        summary: str,
        rank: int = 0,
        world_size: int = 1,
        tower: VisionTower | None = None,
    ) -> None:
        self.spec, self.ops, self.summary = spec, ops, summary
        self.rank, self.world_size = rank, world_size
        self.tower = tower  # on rank 0, if the model takes images
        self.vision = spec.vision
        self.image_token_bytes = spec.vision.width * ops.dtype.itemsize if spec.vision else 0
        self.image_scratch_bytes = tower.working_bytes if tower else 0
        self.reader = reader  # DoRA adapters read base weights again
        self.vocab_size, self.task = spec.vocab_size, spec.task
        self.max_length = spec.max_length if spec.task.generates else spec.task.max_length
        self.takes_whole_prompts = spec.takes_whole_prompts
        self.rope_fixed_until = spec.rope_fixed_until

        self._layout, self._loaded = layout, loaded
        weights = LoadedWeights(loaded, ops.device)
        self.embedding = Embedding(spec, layout, weights)
        self.stack = Stack(spec, layout.stack, weights)
        self.head = LanguageHead(spec, layout, weights, rank) if layout.head else None
        self.has_head = self.head is not None
        pools = rank == 0 and spec.task.kind is not TaskKind.GENERATE
        self.pooler = Pooler(spec, layout, weights) if pools else None
        self.linears = weights.linears
        self.caches = LayerCaches(layout.stack.caches, ops)

        self.weight_bytes = loaded_bytes(loaded)
        self.weight_bytes += tower.weight_bytes if tower else 0

    @cached_property
    def cache_costs(self) -> CacheCosts:
        return self.caches.costs(self.max_length)

    @cached_property
    def traffic(self) -> WeightTraffic:
        return WeightTraffic.of(self.spec, self._loaded)

    @property
    def hidden_states(self) -> Tensor:
        """[tokens, hidden]: those of the last step, after the final norm."""
        return self._hidden

    def with_ops(self, ops: Ops) -> "Decoder":
        """A decoder that shares these weights, but calls `ops`. The self-check traces one."""
        parts = self.spec, self._layout, self._loaded, self.reader
        return Decoder(*parts, ops, self.summary, self.rank, self.world_size)

    def reserve(self, tokens: int, slots: int, outputs: int) -> None:
        self._buffers = Buffers(self.ops, tokens, (*self.embedding.scratch, *self.stack.scratch))
        self._hidden = self._buffers.view(self.stack.output, tokens)
        mrope = self.vision.mrope if self.vision else None
        self._rotaries = {
            rope: Rotary(rope, self.ops, tokens, slots, mrope) for rope in self.spec.ropes
        }
        self.embedding.reserve(self.ops, slots, self.max_length)
        if self.head:
            self.head.reserve(self.ops, outputs)

    def allocate_cache(self, pools: PoolSizes) -> None:
        self.caches.allocate(pools)

    def copy_state(self, source: int, target: int) -> None:
        self.caches.copy_state(source, target)

    def admit(self, admit: Admit) -> None:
        self.embedding.admit(admit)
        for rotary in self._rotaries.values():
            rotary.admit(admit.slot, admit.prompt_length)

    def encode_image(self, pixels: ImagePixels, slice_tokens: int) -> EncodeJob:
        assert self.tower is not None, "only rank 0 has the tower"
        matrices = (linear.projection for linear in self.linears)
        in_layers = (matrix for matrix in matrices if matrix is not self._layout.head)
        token_flops = sum(2 * matrix.outputs * len(matrix.columns) for matrix in in_layers)
        return self.tower.encode(pixels, max_cost=slice_tokens * token_flops)

    def forward(self, batch: Batch) -> None:
        step = ForwardContext(
            self.ops,
            replace(batch, memo={}),
            self._buffers,
            angles={rope: rotary.angles(batch) for rope, rotary in self._rotaries.items()},
            kv_caches=self.caches.kv,
            states=self.caches.states,
            tensor_parallel=self.world_size > 1,
        )
        self.embedding(step, self._buffers.view(self.stack.input, batch.shape.tokens))
        num_done = 0
        if batch.images:  # deepstack: each of the first layers is followed by more image features
            _, *deepstack = batch.images.features.split(self.spec.hidden, dim=1)
            for num_done, features in enumerate(deepstack, 1):
                self.stack(step, range(num_done - 1, num_done))
                self.stack.add_to_output(step, num_done - 1, features)
        self.stack(step, range(num_done, len(self.stack.layers)))

    def logits(self, picks: Tensor, batch: Batch, out: Tensor) -> None:
        assert self.head is not None, "this rank has no part of the head"
        self.head(self.ops, batch, self._hidden, picks, out)

    def pool(self, spans: Tensor, batch: Batch, dense: bool = True) -> Tensor:
        """An fp32 row for each span of the last step's tokens. See `Pooler`."""
        assert self.pooler is not None, "only rank 0 has the pooler"
        return self.pooler(self.ops, batch, self._hidden, spans, dense)
