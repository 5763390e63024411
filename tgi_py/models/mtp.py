"""A multi-token prediction (MTP) head: one more layer, which predicts the token after the next."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Matrix, Ops
from tgi_py.models.buffers import Buffers, Scratch
from tgi_py.models.caches import LayerCaches
from tgi_py.models.layers.attention import SelfAttention
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.latent_attention import LatentSelfAttention
from tgi_py.models.layers.rotary import Rotary
from tgi_py.models.stack import Stack
from tgi_py.models.traffic import WeightTraffic
from tgi_py.protocol.step import Admit
from tgi_py.specs.mtp import MtpLayout
from tgi_py.specs.pieces import Piece
from tgi_py.specs.spec import MtpSpec


class MtpHead:
    """out[i] = norm(layer(projection(norm(embedding of token i + 1) | norm(hidden[i]))))

    `hidden` is the model's output after its final norm, or `out` itself for a further draft. The
    model's LM head turns out[i] into the logits of token i + 2.
    """

    def __init__(
        self,
        spec: MtpSpec,
        layout: MtpLayout,
        loaded: Mapping[Piece, Any],
        embedding: Matrix,
        ops: Ops,
    ) -> None:
        self._spec, self._ops, self._embedding = spec, ops, embedding
        weights = LoadedWeights(loaded, ops.device)
        self._embedding_norm = weights.norm(layout.embedding_norm)
        self._hidden_norm = weights.norm(layout.hidden_norm)
        self._projection = weights.linear(layout.projection)
        self._stack = Stack(spec, layout.stack, weights)
        attention = self._stack.layers[0].first
        assert isinstance(attention, SelfAttention | LatentSelfAttention)
        self._attention = attention
        self.caches = LayerCaches(layout.stack.caches, ops)
        self.traffic = WeightTraffic.of(spec, loaded)
        self._own = (
            Scratch("ids", 1, torch.int32),
            Scratch("joined", 2 * spec.hidden),
            self._stack.input,
        )

    def reserve(self, stored_tokens: int, run_tokens: int, slots: int) -> None:
        """Allocates buffers for the largest `store`, and for the largest `forward`."""
        ops = self._ops
        self._store_buffers = Buffers(ops, stored_tokens, (*self._own, *self._attention.scratch))
        self._run_buffers = Buffers(ops, run_tokens, (*self._own, *self._stack.scratch))
        self.out = self._run_buffers.view(self._stack.output, run_tokens)
        tokens = max(stored_tokens, run_tokens)
        self._rotaries = {rope: Rotary(rope, ops, tokens, slots) for rope in self._spec.ropes}

    def admit(self, admit: Admit) -> None:
        for rotary in self._rotaries.values():
            rotary.admit(admit.slot, admit.prompt_length)

    def store(self, batch: Batch, hidden: Tensor) -> None:
        """Fills the KV cache alone. In a head's one layer, that needs no attention and no MLP."""
        step = self._context(batch, self._store_buffers)
        x = self._project(step, hidden)
        assert self._stack.entry_norm is not None
        self._ops.norm(x, self._stack.entry_norm, x)
        self._attention.store(step, x)

    def forward(self, batch: Batch, hidden: Tensor) -> None:
        """Fills the KV cache and `out`."""
        step = self._context(batch, self._run_buffers)
        self._project(step, hidden)
        self._stack(step)

    def _project(self, step: ForwardContext, hidden: Tensor) -> Tensor:
        ops, batch = step.ops, step.batch
        ids, joined, x = step.scratch(self._own)
        of_token, of_hidden = joined.chunk(2, dim=1)

        ops.read_tokens(replace(batch, history=batch.history[:, 1:]), ids.view(-1))
        ops.lookup(self._embedding, ids.view(-1), x)
        ops.norm(x, self._embedding_norm, of_token)
        ops.norm(hidden[: len(x)], self._hidden_norm, of_hidden)
        self._projection(ops, batch, joined, x)
        return x

    def _context(self, batch: Batch, buffers: Buffers) -> ForwardContext:
        return ForwardContext(
            self._ops,
            batch,
            buffers,
            angles={rope: rotary.angles(batch) for rope, rotary in self._rotaries.items()},
            kv_caches=self.caches.kv,
            states={},
            tensor_parallel=False,
        )
