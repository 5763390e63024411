"""From token ids to the first layer's input."""

import torch
from torch import Tensor

from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.specs.layout import Layout
from tgi_py.specs.spec import DecoderSpec


class Embedding:
    """The token embedding, then any projection, learned positions and norm."""

    def __init__(self, spec: DecoderSpec, layout: Layout, weights: LoadedWeights) -> None:
        self.table = weights.matrix(layout.embedding)
        self.scale = spec.embedding_scale
        self.project_in = weights.linear(layout.project_in) if layout.project_in else None
        self.positions = weights.matrix(layout.positions) if layout.positions else None
        self.norm = weights.optional_norm(layout.embedding_norm)
        self.scratch = (
            Scratch("ids", 1, torch.int32),
            Scratch("embedded", spec.embedding_width or 0),
            Scratch("out", spec.hidden),
        )

    def __call__(self, step: ForwardContext, out: Tensor) -> None:
        """out: [tokens, hidden]"""
        ops, batch = step.ops, step.batch
        ids, unprojected, positions = step.scratch(self.scratch)
        ids = ids.view(-1)

        ops.read_tokens(batch, ids)
        ops.lookup(self.table, ids, unprojected if self.project_in else out, self.scale)
        if self.project_in:
            self.project_in(ops, batch, unprojected, out)
        if self.positions:
            ops.lookup(self.positions, batch.positions, positions)
            ops.add(positions, out)
        if self.norm:
            ops.norm(out, self.norm, out)
