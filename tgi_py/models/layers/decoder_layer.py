"""One transformer layer: attention and a feed-forward, around the residual stream."""

from dataclasses import dataclass

from tgi_py.kernels.operands import NormParams
from tgi_py.kernels.ops import KvCache
from tgi_py.models.layers.attention import SelfAttention
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.mlp import Mlp
from tgi_py.models.layers.moe import MoE
from tgi_py.specs.spec import Wiring

_ATTENTION, _MLP = 0, 1  # the branches, as indices of `output_norms`


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    """x += attention(norm(x)); x += mlp(norm(x)), or another of the forms that `Wiring` lists.

    Each residual add is fused with the norm that follows it. So a layer finds its input already
    normalised in `buffers.normed`, and leaves the next layer's there. Where norms act on the
    residual stream itself, as in post-norm models, `normed` and `residual` are one buffer.
    """

    wiring: Wiring
    residual_scale: float  # multiplies a branch's output as it is added
    attention: SelfAttention
    mlp_norm: NormParams | None  # None if the MLP shares attention's input
    mlp: Mlp | MoE
    output_norms: tuple[NormParams, ...]  # of each branch's output, or empty
    exit_norm: NormParams | None  # the next layer's input norm, or the model's final norm

    def __call__(self, step: ForwardContext, cache: KvCache) -> None:
        """Updates the buffers `residual` and `normed`, both [tokens, hidden]."""
        ops, buffers = step.ops, step.buffers
        normed, out = buffers.normed, buffers.out

        self.attention(step, cache, normed, out)
        if self.wiring in (Wiring.PARALLEL, Wiring.PARALLEL_TWO_NORMS):
            if self.mlp_norm:
                ops.norm(buffers.residual, self.mlp_norm, normed)
            self.mlp(step, normed, buffers.parallel_out)
            ops.add(buffers.parallel_out, out)  # so that both branches share one all-reduce
        else:
            self._add_residual(step, _ATTENTION, self.mlp_norm)
            self.mlp(step, normed, out)
        self._add_residual(step, _MLP, self.exit_norm)

    def _add_residual(
        self, step: ForwardContext, branch: int, next_norm: NormParams | None
    ) -> None:
        """residual += scale * out, summed across shards; then normed = next_norm(residual)."""
        ops, out, residual = step.ops, step.buffers.out, step.buffers.residual
        step.all_reduce(out)
        if self.output_norms:
            ops.norm(out, self.output_norms[branch], out)
        if next_norm:
            ops.add_norm(out, residual, next_norm, step.buffers.normed, self.residual_scale)
        else:
            ops.add(out, residual, self.residual_scale)
