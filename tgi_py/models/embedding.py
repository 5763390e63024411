"""From token ids to the first layer's input."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tgi_py.kernels.ops import Ops
from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.per_layer_input import PerLayerEmbedding
from tgi_py.models.slot_table import SlotTable
from tgi_py.protocol.step import Admit
from tgi_py.specs.layout import Layout
from tgi_py.specs.spec import DecoderSpec


class Embedding:
    """A token's embedding or an image's row; then any positions, norm and per-layer inputs."""

    def __init__(self, spec: DecoderSpec, layout: Layout, weights: LoadedWeights) -> None:
        self.table = weights.matrix(layout.embedding)
        self._first_id = layout.embedding.parts[0].rows[0].start  # of this shard's rows
        self._is_split = bool(layout.vocabulary_split)
        self.scale = spec.embedding_scale
        self.project_in = weights.linear(layout.project_in) if layout.project_in else None
        self.positions = weights.matrix(layout.positions) if layout.positions else None
        self.token_types = weights.matrix(layout.token_types) if layout.token_types else None
        self._pad_position = spec.pad_position
        self.norm = weights.optional_norm(layout.embedding_norm)
        per_layer = layout.per_layer_embedding
        self.per_layer = PerLayerEmbedding(spec, per_layer, weights) if per_layer else None
        self._own = (
            Scratch("ids", 1, torch.int32),
            Scratch("embedded", spec.embedding_width or 0),
            Scratch("out", spec.hidden),
        )
        self.scratch = (*self._own, *(self.per_layer.scratch if self.per_layer else ()))

    def reserve(self, ops: Ops, slots: int, max_length: int) -> None:
        counts_on = self._pad_position is not None
        self._position_ids = SlotTable(ops, slots, max_length) if counts_on else None
        self._type_ids = SlotTable(ops, slots, max_length) if self.token_types else None

    def admit(self, admit: Admit) -> None:
        if self._position_ids and self._pad_position is not None:
            is_text = np.array(admit.tokens) != self._pad_position
            self._position_ids.write(admit.slot, is_text.cumsum() * is_text + self._pad_position)
        if self._type_ids:
            types = admit.pooling.token_types if admit.pooling else ()
            self._type_ids.write(admit.slot, types or np.zeros(len(admit.tokens), np.int32))

    def __call__(self, step: ForwardContext, out: Tensor) -> None:
        """out: [tokens, hidden]"""
        ops, batch = step.ops, step.batch
        ids, unprojected, term = step.scratch(self._own)
        ids = ids.view(-1)

        images = batch.images
        ops.read_tokens(replace(batch, slots=images.token_slots) if images else batch, ids)
        embedded = unprojected if self.project_in else out
        ops.lookup(self.table, ids, embedded, self.scale, self._first_id)
        if self._is_split:  # one shard has a token's row, and the others add zeros
            ops.all_reduce(embedded)
        if self.project_in:
            self.project_in(ops, batch, unprojected, out)
        if images:  # out = is_text * out + features
            ops.moe_combine(out, images.is_text, out)
            ops.add(images.features[:, : out.shape[1]], out)
        if self.positions:
            if self._position_ids:
                self._position_ids.read(batch, ids)
            ops.lookup(self.positions, ids if self._position_ids else batch.positions, term)
            ops.add(term, out)
        if self._type_ids:
            self._type_ids.read(batch, ids)
            ops.lookup(self.token_types, ids, term)
            ops.add(term, out)
        if self.norm:
            ops.norm(out, self.norm, out)
        if self.per_layer:
            self.per_layer(step, ids, out)
