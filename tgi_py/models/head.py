"""From final hidden states to logits."""

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Ops
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.specs.layout import Layout
from tgi_py.specs.spec import DecoderSpec


class LanguageHead:
    """The LM head, for the tokens that are sampled from. Only rank 0 has one."""

    def __init__(self, spec: DecoderSpec, layout: Layout, weights: LoadedWeights) -> None:
        assert layout.head is not None
        self._spec = spec
        self.project_out = weights.linear(layout.project_out) if layout.project_out else None
        self.proj = weights.linear(layout.head)

    def reserve(self, ops: Ops, outputs: int) -> None:
        self._picked, self._projected = (
            torch.empty(outputs, width, dtype=ops.dtype, device=ops.device)
            for width in (self._spec.hidden, self._spec.embedding_width or 0)
        )

    def __call__(self, ops: Ops, batch: Batch, hidden: Tensor, picks: Tensor, out: Tensor) -> None:
        """out [picks, vocabulary] = the logits of the rows `picks` of `hidden`."""
        spec, x = self._spec, self._picked[: len(picks)]
        ops.gather(hidden, picks, x)
        if self.project_out:
            picked, x = x, self._projected[: len(picks)]
            self.project_out(ops, batch, picked, x)
        self.proj(ops, batch, x, out)
        if spec.logit_scale != 1 or spec.logit_cap:
            ops.scale_logits(out, spec.logit_scale, spec.logit_cap)
