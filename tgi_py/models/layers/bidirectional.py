"""Bidirectional self-attention over ragged segments, for encoders and vision towers."""

import math

import torch
from torch import Tensor

from tgi_py.kernels.encoder import BidirectionalParams
from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.qkv_norms import qkv_norms
from tgi_py.specs.layers.bidirectional import BidirectionalLayout, BucketedBias


class BidirectionalSelfAttention:
    """softmax(scale * rope(Q) @ rope(K).T + bias) @ V in each segment, then the projection out."""

    def __init__(self, layout: BidirectionalLayout, weights: LoadedWeights, layer: int) -> None:
        self.spec = spec = layout.spec
        heads, distance_bias = layout.heads, None
        if spec.bucketed_bias and layout.bucketed_bias:
            table = weights.parameter(layout.bucketed_bias)[:, heads.start : heads.stop]
            distance_bias = table[_buckets(spec.bucketed_bias).to(table.device)].T.contiguous()
        self.qkv_proj = weights.linear(layout.qkv)  # column-parallel: split by head
        self.norms = qkv_norms(layout, weights)
        self.out_proj = weights.linear(layout.out)  # row-parallel
        self.params = BidirectionalParams(
            heads=len(heads),
            kv_heads=len(layout.kv_heads),
            head_size=spec.head_size,
            scale=spec.scale,
            radius=spec.radius,
            cap=spec.cap,
            distance_bias=distance_bias,
        )
        self._own = (
            Scratch("qkv", layout.qkv.outputs),
            Scratch("attended", len(heads) * spec.head_size),
        )
        self.scratch: tuple[Scratch, ...] = (
            *self._own,
            *(self.norms.scratch if self.norms else ()),
        )

    def __call__(self, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        ops, segments = step.ops, step.segments_of(self.spec.segments)
        qkv, first = step.projected or (step.scratch(self._own[:1])[0], 0)
        (attended,) = step.scratch(self._own[1:])

        if not step.projected:
            self.project(step, x, qkv)
        ops.bidirectional_attend(qkv, self.params, segments, attended, first)
        self.out_proj(ops, step.batch, attended, out)

    def project(self, step: ForwardContext, x: Tensor, qkv: Tensor) -> None:
        """Q|K|V, normalised and rotated."""
        ops, spec, params = step.ops, self.spec, self.params
        self.qkv_proj(ops, step.batch, x, qkv)
        if self.norms:
            self.norms(step, qkv)
        if spec.rope:
            q_and_k = qkv[:, : (params.heads + params.kv_heads) * params.head_size]
            stride = 1 if spec.paired_rope else spec.rope.pairs // spec.rope_axes
            ops.rope(q_and_k, params.head_size, step.angles[spec.rope], stride)


def _buckets(bias: BucketedBias) -> Tensor:
    """The bucket of each key - query within ±max_distance: exact if near, then logarithmic."""
    distance = torch.arange(-bias.max_distance, bias.max_distance + 1)
    side, exact, steps = bias.buckets // 2, bias.buckets // 4, distance.abs()
    growth = (steps.clamp(min=exact) / exact).log() / math.log(bias.max_distance / exact)
    far = (exact + (growth * (side - exact)).long()).clamp(max=side - 1)
    return side * (distance > 0) + torch.where(steps < exact, steps, far)
