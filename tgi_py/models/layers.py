"""A decoder's layers. They call only `Ops` and read no value, so that a step can be recorded."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.operands import AttentionParams, NormParams
from tgi_py.kernels.ops import KvCache, Matrix, Ops
from tgi_py.models.buffers import Buffers
from tgi_py.models.linear import Linear
from tgi_py.specs.activation import Activation
from tgi_py.specs.spec import Wiring


@dataclass(frozen=True, slots=True)
class ForwardContext:
    ops: Ops
    batch: Batch
    buffers: Buffers  # cut to this step's tokens
    angles: Sequence[Tensor]  # one for each of the model's rotary tables
    sharded: bool

    def linear(self, layer: Linear, x: Tensor, out: Tensor) -> None:
        layer(self.ops, self.batch, x, out)

    def sum_shards(self, x: Tensor) -> None:
        if self.sharded:
            self.ops.all_reduce(x)


@dataclass(frozen=True, slots=True)
class SelfAttention:
    qkv: Linear  # split by head
    qk_norms: tuple[NormParams, ...]
    attention: AttentionParams
    rotary: int | None  # which table
    out: Linear  # its output is this shard's part of a sum

    def __call__(self, step: ForwardContext, cache: KvCache, x: Tensor, out: Tensor) -> None:
        ops, attention, qkv = step.ops, self.attention, step.buffers.qkv
        queries, keys = (n * attention.head_size for n in (attention.heads, attention.kv_heads))
        q = qkv[:, :queries]
        step.linear(self.qkv, x, qkv)
        if self.qk_norms:
            ops.norm_heads(q, self.qk_norms[0])
            ops.norm_heads(qkv[:, queries : queries + keys], self.qk_norms[1])
        angles = None if self.rotary is None else step.angles[self.rotary]
        ops.rope_store(qkv, attention, angles, cache, step.batch)
        ops.attend(q, attention, cache, step.batch, step.buffers.attended)
        step.linear(self.out, step.buffers.attended, out)


@dataclass(frozen=True, slots=True)
class Mlp:
    up: Linear  # gate|up, if gated
    activation: Activation
    down: Linear  # its output is this shard's part of a sum

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        up = step.buffers.up[:, : self.up.matrix.outputs]
        inner = step.buffers.inner[:, : len(self.down.projection.columns)]
        step.linear(self.up, x, up)
        step.ops.activate(up, self.activation, inner)
        step.linear(self.down, inner, out)


@dataclass(frozen=True, slots=True)
class MoE:
    """Every shard routes alike, and holds its columns of every expert."""

    router: Linear
    renormalize: bool
    up: Matrix
    activation: Activation
    down: Matrix
    shared: tuple[Mlp, Linear] | None  # an expert for every token, and its gate

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops, buffers = step.ops, step.buffers
        up, inner, each = (
            buffer.view(buffers.experts.numel(), -1)
            for buffer in (buffers.expert_up, buffers.expert_inner, buffers.expert_out)
        )
        step.linear(self.router, x, buffers.scores)
        ops.route(buffers.scores, self.renormalize, buffers.experts, buffers.weights)
        ops.expert_linear(x, self.up, buffers.experts, up)
        ops.activate(up, self.activation, inner)
        ops.expert_linear(inner, self.down, buffers.experts, each)
        ops.moe_combine(each, buffers.weights, out)
        if self.shared:
            (mlp, gate), spare = self.shared, each[: len(x)]
            mlp(step, x, spare)
            step.linear(gate, x, buffers.shared_gate)
            ops.add_gated(spare, buffers.shared_gate, out)


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    """Finds its input in `normed`, and leaves the next block's there.

    Where norms act on the residual stream itself, `normed` and `residual` are one buffer.
    """

    wiring: Wiring
    residual_scale: float
    attention: SelfAttention
    mlp_norm: NormParams | None
    mlp: Mlp | MoE
    output_norms: tuple[NormParams, ...]
    exit_norm: NormParams | None

    def __call__(self, step: ForwardContext, cache: KvCache) -> None:
        ops, buffers = step.ops, step.buffers
        normed, out = buffers.normed, buffers.out
        self.attention(step, cache, normed, out)
        if self.wiring in (Wiring.PARALLEL, Wiring.PARALLEL_TWO_NORMS):
            if self.mlp_norm:
                ops.norm(buffers.residual, self.mlp_norm, normed)
            self.mlp(step, normed, buffers.side)
            ops.add(buffers.side, out)
        else:
            self._join(step, 0, self.mlp_norm)
            self.mlp(step, normed, out)
        self._join(step, 1, self.exit_norm)

    def _join(self, step: ForwardContext, branch: int, next_norm: NormParams | None) -> None:
        """Adds a branch's output to the residual stream."""
        ops, out, residual = step.ops, step.buffers.out, step.buffers.residual
        step.sum_shards(out)
        if self.output_norms:
            ops.norm(out, self.output_norms[branch], out)
        if next_norm:
            ops.add_norm(out, residual, next_norm, step.buffers.normed, self.residual_scale)
        else:
            ops.add(out, residual, self.residual_scale)
