"""One decoder layer: a mixer and a feed-forward, around the residual stream."""

from torch import Tensor

from tgi_py.kernels.operands import NormParams
from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.kinds import build_sublayer
from tgi_py.models.layers.per_layer_input import PerLayerMixer
from tgi_py.specs.layout import LayerLayout
from tgi_py.specs.spec import StackSpec, Wiring


class DecoderLayer:
    """x += mixer(norm(x)); x += ffn(norm(x)), or another of the forms that `Wiring` lists.

    Each residual add is fused with the norm that follows it. So a layer finds its input already
    normalised in `normed`, and leaves the next layer's there. Where sublayers read the residual
    stream itself, as in post-norm models, `normed` and `residual` are one buffer.
    """

    def __init__(
        self, spec: StackSpec, layout: LayerLayout, weights: LoadedWeights, layer: int
    ) -> None:
        self.parallel = spec.wiring in (Wiring.PARALLEL, Wiring.PARALLEL_TWO_NORMS)
        self.residual_scale = spec.residual_scale  # multiplies a sublayer's output as it is added
        self.first = build_sublayer(layout.first, weights, layer)
        self.mlp_norm = weights.optional_norm(layout.mlp_norm)  # None if they share one input
        self.second = build_sublayer(layout.second, weights, layer) if layout.second else None
        self.output_norms = tuple(map(weights.norm, layout.output_norms))
        per_layer = layout.per_layer_input
        self.per_layer = PerLayerMixer(spec, per_layer, weights, layer) if per_layer else None
        self.scale = weights.parameter(layout.scale) if layout.scale else None
        self.exit_norm = weights.optional_norm(layout.exit_norm)

        self._outputs = (
            Scratch("out", spec.hidden),
            Scratch("parallel_out", spec.hidden if self.parallel else 0),
        )
        self.scratch = (
            *self._outputs,
            *self.first.scratch,
            *(self.second.scratch if self.second else ()),
            *(self.per_layer.scratch if self.per_layer else ()),
        )

    def __call__(self, step: ForwardContext, residual: Tensor, normed: Tensor) -> None:
        """Updates `residual` and `normed`, both [tokens, hidden]."""
        ops = step.ops
        out, parallel_out = step.scratch(self._outputs)

        def finish(sublayer: int) -> None:
            """Sums a sublayer's `out` across shards, and applies any norm of its own."""
            step.all_reduce(out)
            if self.output_norms:
                ops.norm(out, self.output_norms[sublayer], out)

        def add_residual(next_norm: NormParams | None = None) -> None:
            """residual += scale * out; then normed = next_norm(residual)."""
            if next_norm:
                ops.add_norm(out, residual, next_norm, normed, self.residual_scale)
            else:
                ops.add(out, residual, self.residual_scale)

        self.first(step, normed, out)
        if self.second and self.parallel:
            if self.mlp_norm:
                ops.norm(residual, self.mlp_norm, normed)
            self.second(step, normed, parallel_out)
            ops.add(parallel_out, out)  # so that both sublayers share one all-reduce
        elif self.second:
            finish(0)
            add_residual(self.mlp_norm)
            self.second(step, normed, out)
        finish(1 if self.second else 0)
        if self.per_layer:
            add_residual()
            self.per_layer(step, residual, out)
        if self.scale is None:
            add_residual(self.exit_norm)
            return
        add_residual()
        ops.rescale(self.scale, residual)
        if self.exit_norm:
            ops.norm(residual, self.exit_norm, normed)
