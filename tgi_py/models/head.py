"""From final hidden states to logits."""

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Ops
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.specs.layout import Layout
from tgi_py.specs.spec import DecoderSpec

_ROW_ALIGNMENT = 16  # logits; cuBLAS and Triton are fastest on rows that start at such a multiple
_GATHERED_ROWS = 128  # of logits in one all-gather, which bounds its buffer


class LanguageHead:
    """The LM head, for the tokens that are sampled from.

    If the vocabulary is split, each shard computes the logits of its own ids, and rank 0 gets all.
    """

    def __init__(
        self, spec: DecoderSpec, layout: Layout, weights: LoadedWeights, rank: int
    ) -> None:
        assert layout.head is not None
        self._spec, self._rank = spec, rank
        self._widths = [len(rows) for rows in layout.vocabulary_split]  # by rank
        self.project_out = weights.linear(layout.project_out) if layout.project_out else None
        self.proj = weights.linear(layout.head)

    def reserve(self, ops: Ops, outputs: int) -> None:
        self._picked, self._projected = (
            torch.empty(outputs, width, dtype=ops.dtype, device=ops.device)
            for width in (self._spec.hidden, self._spec.embedding_width or 0)
        )
        # An all-gather takes equal shapes, so each shard's logits are padded to the widest.
        width = max(self._widths, default=0)
        width += -width % _ROW_ALIGNMENT
        self._padded = torch.empty(outputs, width, device=ops.device)
        rows = len(self._widths) * min(outputs, _GATHERED_ROWS)
        self._gathered = torch.empty(rows, width, device=ops.device)

    def __call__(self, ops: Ops, batch: Batch, hidden: Tensor, picks: Tensor, out: Tensor) -> None:
        """out [picks, vocabulary] = the logits of the rows `picks` of `hidden`, on rank 0."""
        count, widths = len(picks), self._widths
        x = self._picked[:count]
        ops.gather(hidden, picks, x)
        if self.project_out:
            picked, x = x, self._projected[:count]
            self.project_out(ops, batch, picked, x)
        if not widths:
            self._own_logits(ops, batch, x, out)
            return
        padded = self._padded[:count]
        self._own_logits(ops, batch, x, padded[:, : widths[self._rank]])
        for first in range(0, count, _GATHERED_ROWS):
            own, joined = (each[first : first + _GATHERED_ROWS] for each in (padded, out))
            gathered = self._gathered[: len(widths) * len(own)]
            ops.all_gather_columns(own, widths, gathered, joined if self._rank == 0 else None)

    def _own_logits(self, ops: Ops, batch: Batch, x: Tensor, out: Tensor) -> None:
        spec = self._spec
        self.proj(ops, batch, x, out)
        if spec.logit_scale != 1 or spec.logit_cap:
            ops.scale_logits(out, spec.logit_scale, spec.logit_cap)
