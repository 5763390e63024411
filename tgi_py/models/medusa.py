"""Medusa heads: each predicts one later token from the model's final hidden state."""

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Matrix
from tgi_py.models.decoder import Decoder
from tgi_py.models.traffic import WeightTraffic
from tgi_py.specs.activation import Activation
from tgi_py.specs.medusa import MedusaSpec
from tgi_py.specs.projection import Projection
from tgi_py.weights.linear import WeightReader


class MedusaHeads:
    """For each head: x += silu(block(x)) for each block, then out(x) or the model's LM head."""

    def __init__(self, spec: MedusaSpec, target: Decoder, reader: WeightReader) -> None:
        assert target.head is not None
        self._ops, self._hidden_size, self._lm_head = target.ops, spec.hidden, target.head

        def pack(projection: Projection) -> Matrix:
            return target.ops.pack(*reader.read(projection))

        self.heads = [
            ([pack(block) for block in head.blocks], pack(head.out) if head.out else None)
            for head in spec.layout
        ]
        blocks, out = self.heads[0]
        matrices = (*blocks, out or target.head.proj.matrix)
        self.traffic = WeightTraffic(sum(matrix.nbytes for matrix in matrices))  # of one head

    def reserve(self, tokens: int) -> None:
        ops = self._ops
        self._buffers = [
            torch.empty(tokens, self._hidden_size, dtype=ops.dtype, device=ops.device)
            for _ in range(3)
        ]

    def logits(self, head: int, hidden: Tensor, picks: Tensor, batch: Batch, out: Tensor) -> None:
        """hidden: [tokens, hidden]. out: [tokens, vocabulary]. `picks` counts the tokens."""
        ops, (blocks, own_out) = self._ops, self.heads[head]
        x, projected, activated = (buffer[: len(picks)] for buffer in self._buffers)

        ops.gather(hidden, picks, x)
        for block in blocks:
            ops.linear(x, block, projected)
            ops.activate(projected, Activation.SILU, activated)
            ops.add(activated, x)
        if own_out:
            ops.linear(x, own_out, out)
        else:
            self._lm_head(ops, batch, x, picks, out)
