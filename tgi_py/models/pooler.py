"""From final hidden states to embeddings, or to a classifier's logits."""

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Ops
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.specs.layout import Layout
from tgi_py.specs.pooling import Pooling
from tgi_py.specs.spec import DecoderSpec


class Pooler:
    """Pools runs of tokens, then applies any dense layers. Only rank 0 has one.

    It runs after the step and is never captured, so it takes buffers as it needs them.
    """

    def __init__(self, spec: DecoderSpec, layout: Layout, weights: LoadedWeights) -> None:
        self._maximum = spec.task.pooling is Pooling.MAX
        self._layers = [
            (weights.linear(layer.linear), layer.activation, weights.optional_norm(layer.norm))
            for layer in layout.pooler
        ]
        self.linears = [linear for linear, _, _ in self._layers]

    def __call__(
        self, ops: Ops, batch: Batch, hidden: Tensor, spans: Tensor, dense: bool = True
    ) -> Tensor:
        """fp32 [spans, width]. `batch` has a token for each span, as in `LoadedModel.logits`."""

        def rows(width: int, is_result: bool) -> Tensor:
            dtype = torch.float32 if is_result else ops.dtype
            return torch.empty(len(spans), width, dtype=dtype, device=ops.device)

        layers = self._layers if dense else []
        x = rows(hidden.shape[1], is_result=not layers)
        ops.pool(hidden, spans, x, self._maximum)
        for linear, activation, norm in layers:
            is_last = linear is self.linears[-1] and activation is None and not norm
            y = rows(linear.projection.outputs, is_result=is_last)
            linear(ops, batch, x, y)
            x = y
            if activation is not None:
                x = torch.empty_like(y)
                ops.activate(y, activation, x)
            if norm:
                ops.norm(x, norm, x)
        return x.float()
