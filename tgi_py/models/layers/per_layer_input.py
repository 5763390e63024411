"""Gemma 4's per-layer inputs: their embedding, and their way into each layer.

All layers' inputs lie side by side in one buffer, after one spare place. A layer writes its gate
over the place before its own input, which is no longer needed, and so gives `activate` gate|input.
"""

import math

from torch import Tensor

from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.specs.per_layer_input import PerLayerEmbeddingLayout, PerLayerInputLayout
from tgi_py.specs.spec import StackSpec


def _inputs_buffer(spec: StackSpec) -> Scratch:
    assert spec.per_layer_input is not None
    return Scratch("per_layer_inputs", (1 + len(spec.layers)) * spec.per_layer_input.width)


class PerLayerEmbedding:
    """(table[token] * sqrt(width) + norm(projection(embedding))) / sqrt(2), for every layer."""

    def __init__(
        self, spec: StackSpec, layout: PerLayerEmbeddingLayout, weights: LoadedWeights
    ) -> None:
        [self.width] = layout.norm.shape
        self.table = weights.matrix(layout.table)
        self.projection = weights.linear(layout.projection)
        self.norm = weights.norm(layout.norm)
        self.scratch = _inputs_buffer(spec), Scratch("up", layout.projection.outputs)

    def __call__(self, step: ForwardContext, ids: Tensor, embedded: Tensor) -> None:
        ops = step.ops
        buffer, projected = step.scratch(self.scratch)
        inputs = buffer[:, self.width :]

        ops.lookup(self.table, ids, inputs, math.sqrt(self.width / 2))
        self.projection(ops, step.batch, embedded, projected)
        ops.norm_heads(projected, self.norm)
        ops.add(projected, inputs, math.sqrt(1 / 2))


class PerLayerMixer:
    """norm(projection(act(gate(x)) * this layer's input))"""

    def __init__(
        self, spec: StackSpec, layout: PerLayerInputLayout, weights: LoadedWeights, layer: int
    ) -> None:
        assert spec.per_layer_input is not None
        self.width, self.activation = spec.per_layer_input.width, spec.per_layer_input.activation
        self.start = layer * self.width
        self.gate = weights.linear(layout.gate)
        self.projection = weights.linear(layout.projection)
        self.norm = weights.norm(layout.norm)
        self.scratch = _inputs_buffer(spec), Scratch("inner", self.width)

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        """x, out: [tokens, hidden]. Every shard gets the whole result."""
        ops, batch = step.ops, step.batch
        buffer, inner = step.scratch(self.scratch)
        gate_and_input = buffer[:, self.start : self.start + 2 * self.width]

        self.gate(ops, batch, x, gate_and_input[:, : self.width])
        ops.activate(gate_and_input, self.activation, inner)
        self.projection(ops, batch, inner, out)
        ops.norm(out, self.norm, out)
