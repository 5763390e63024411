"""The norms that attention may apply to Q, K and V, before RoPE."""

import torch
from torch import Tensor

from tgi_py.kernels.operands import NormParams
from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.specs.layers.attention import AttentionLayout


class HeadNorms:
    """Normalises each head by itself. The weights are joined, so that one op does them all."""

    scratch: tuple[Scratch, ...] = ()

    def __init__(self, layout: AttentionLayout, weights: LoadedWeights) -> None:
        spec, size = layout.spec, layout.spec.head_size
        bare = NormParams(torch.ones(size, device=weights.device), None, layout.eps)
        qk_norms = [bare, bare] if spec.bare_qk_norm else [*map(weights.norm, layout.qk_norms)]
        q_heads, kv_heads = len(layout.heads), len(layout.kv_heads)
        # Those of Q, K and V that are normalised, each with its number of heads.
        by_part = list(zip(qk_norms, (q_heads, kv_heads), strict=False))
        if spec.kv_source is not None:  # it reads another layer's K and V
            by_part = by_part[:1]
        elif spec.bare_v_norm:
            by_part.append((bare, kv_heads))
        start = 0 if qk_norms else q_heads + kv_heads

        weight = torch.cat([norm.weight.expand(heads, size) for norm, heads in by_part])
        biases = [norm.bias.expand(heads, size) for norm, heads in by_part if norm.bias is not None]
        bias = torch.cat(biases) if biases else None
        self.norm = NormParams(weight, bias, layout.eps, by_part[0][0].centered)
        self.columns = slice(start * size, (start + len(weight)) * size)

    def __call__(self, step: ForwardContext, qkv: Tensor) -> None:
        step.ops.norm_heads(qkv[:, self.columns], self.norm)


class WholeNorms:
    """An RMS norm over all heads of Q, and one over all heads of K, across the shards."""

    scratch: tuple[Scratch, ...] = (Scratch("mean_squares", 2, torch.float32),)

    def __init__(self, layout: AttentionLayout, weights: LoadedWeights) -> None:
        spec = layout.spec
        self.norms = tuple(map(weights.norm, layout.qk_norms))
        # Several shards may hold one KV head. It counts on the one with its first query head.
        counts_keys = layout.heads.start % (spec.heads // spec.kv_heads) == 0
        q_width, k_width = (norm.shape[0] for norm in layout.qk_norms)
        self.shares = 1 / q_width, counts_keys / k_width

    def __call__(self, step: ForwardContext, qkv: Tensor) -> None:
        ops, widths = step.ops, [len(norm.weight) for norm in self.norms]
        q_and_k = qkv[:, : sum(widths)].split(widths, dim=1)
        if not step.tensor_parallel:
            for x, norm in zip(q_and_k, self.norms, strict=True):
                ops.norm(x, norm, x)
            return
        [mean_squares] = step.scratch(self.scratch)
        columns = mean_squares.split(1, dim=1)
        for x, share, column in zip(q_and_k, self.shares, columns, strict=True):
            ops.sum_squares(x, share, column)
        ops.all_reduce(mean_squares)
        for x, norm, column in zip(q_and_k, self.norms, columns, strict=True):
            ops.norm_slice(column, norm, x)


def qkv_norms(layout: AttentionLayout, weights: LoadedWeights) -> HeadNorms | WholeNorms | None:
    spec = layout.spec
    if layout.qk_norms and spec.qk_norm_whole:
        return WholeNorms(layout, weights)
    if layout.qk_norms or spec.bare_qk_norm or (spec.bare_v_norm and spec.kv_source is None):
        return HeadNorms(layout, weights)
    return None
