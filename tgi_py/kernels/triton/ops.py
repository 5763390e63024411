"""The GPU's `Ops`: each op calls its Triton kernel, or cuBLAS."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch, SamplingBatch
from tgi_py.kernels.operands import AttentionParams, NormParams, RouterParams, Weight
from tgi_py.kernels.ops import Ops
from tgi_py.kernels.triton import (
    conv,
    elementwise,
    linear_attention,
    matmul,
    routing,
    sampling,
    selective_scan,
)
from tgi_py.kernels.triton.attention import attend
from tgi_py.kernels.triton.cache import TritonKvCache, rope_store
from tgi_py.kernels.triton.encoder import TritonEncoderOps
from tgi_py.kernels.triton.latent import TritonLatentOps
from tgi_py.kernels.triton.lora import Bank, lora
from tgi_py.kernels.triton.norm import norm_slice, normalize, sum_squares
from tgi_py.kernels.triton.runtime import TritonRuntime
from tgi_py.kernels.triton.tiles import BLOCK_SIZE, FUSED_TOKENS
from tgi_py.kernels.triton.weights import DenseMatrix, TiledMatrix, tile_weights
from tgi_py.specs.activation import Activation


class TritonOps(TritonEncoderOps, TritonLatentOps, Ops):
    """`Ops` on Triton's kernels, with cuBLAS for dense matmuls."""

    name = "triton"
    runtime: TritonRuntime
    block_size = BLOCK_SIZE
    causal_conv = staticmethod(conv.causal_conv)
    linear_attention = staticmethod(linear_attention.linear_attention)
    selective_scan = staticmethod(selective_scan.selective_scan)

    def __init__(
        self,
        runtime: TritonRuntime,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        graph_batch_sizes: Sequence[int] | None = None,
    ) -> None:
        self.device = runtime.device
        self.dtype = dtype
        self.kv_dtype = kv_dtype
        self.runtime = runtime
        if graph_batch_sizes is not None:
            runtime.graph_batch_sizes = graph_batch_sizes

    def pack(self, weight: Weight, bias: Tensor | None = None) -> DenseMatrix | TiledMatrix:
        if isinstance(weight, Tensor):
            return DenseMatrix(weight, bias, self.runtime, self.dtype)
        return tile_weights([weight], 1, bias, self.runtime, self.dtype)

    def pack_experts(
        self, weights: Iterable[Weight], count: int, bias: Tensor | None = None
    ) -> TiledMatrix:
        return tile_weights(weights, count, bias, self.runtime, self.dtype)

    def new_cache(self, blocks: int, kv_heads: int, head_size: int) -> TritonKvCache:
        return TritonKvCache(blocks, kv_heads, head_size, self.kv_dtype, self.device)

    def new_lora_bank(self, adapter_slots: int, inputs: int, outputs: int, max_rank: int) -> Bank:
        return Bank(self.runtime, self.dtype, adapter_slots, max_rank)

    def read_tokens(self, batch: Batch, out: Tensor) -> None:
        elementwise.read_tokens(batch, out)

    def lookup(
        self,
        table: DenseMatrix | TiledMatrix,
        ids: Tensor,
        out: Tensor,
        scale: float = 1.0,
        first: int = 0,
    ) -> None:
        if isinstance(table, DenseMatrix):
            elementwise.gather(table.weight, ids, out, scale, first)
        else:
            matmul.dequantize(table, out, ids, first, scale)

    def gather(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        elementwise.gather(x, index, out)

    def linear(self, x: Tensor, matrix: DenseMatrix | TiledMatrix, out: Tensor) -> None:
        if self.runtime.warming_up:
            layout = x.shape[1], x.stride(0), out.shape[1], out.stride(0), out.dtype
            min_rows = 1 if isinstance(matrix, DenseMatrix) else FUSED_TOKENS + 1
            self.runtime.note_matmul(
                (type(matrix), matrix.bias is None, layout),
                range(min_rows, len(x) + 1),
                lambda num_rows: self.linear(x[:num_rows], matrix, out[:num_rows]),
            )
        if isinstance(matrix, DenseMatrix):
            matmul.multiply_dense(x, matrix.weight, matrix.bias, out)
        else:
            matmul.multiply_quantized(self.runtime, x, matrix, out)

    def lora(self, x: Tensor, bank: Bank, batch: Batch, out: Tensor) -> None:
        lora(x, bank, batch, out)

    def add(self, x: Tensor, out: Tensor, scale: float = 1.0) -> None:
        out.add_(x, alpha=scale)

    def norm(self, x: Tensor, norm: NormParams, out: Tensor) -> None:
        normalize(x, norm, out)

    def add_norm(
        self, x: Tensor, residual: Tensor, norm: NormParams, out: Tensor, scale: float = 1.0
    ) -> None:
        normalize(x, norm, out, residual, scale)

    def norm_heads(self, x: Tensor, norm: NormParams) -> None:
        normalize(x, norm, x)

    def sum_squares(self, x: Tensor, scale: float, out: Tensor) -> None:
        sum_squares(x, scale, out)

    def norm_slice(self, mean_squares: Tensor, norm: NormParams, x: Tensor) -> None:
        norm_slice(mean_squares, norm, x)

    def rescale(self, factor: Tensor, x: Tensor) -> None:
        x.mul_(factor)

    def activate(
        self, x: Tensor, activation: Activation, out: Tensor, limit: float | None = None
    ) -> None:
        elementwise.activate(x, activation, out, limit)

    def sigmoid_gate(self, gate: Tensor, x: Tensor) -> None:
        elementwise.sigmoid_gate(gate, x)

    def angles(
        self, frequencies: Tensor, batch: Batch, out: Tensor, axes: Tensor | None = None
    ) -> None:
        elementwise.angles(frequencies, batch, out, axes)

    def rope_store(
        self,
        qkv: Tensor,
        attention: AttentionParams,
        angles: Tensor | None,
        cache: TritonKvCache,
        batch: Batch,
    ) -> None:
        rope_store(qkv, attention, angles, cache, batch)

    def attend(
        self, q: Tensor, attention: AttentionParams, cache: TritonKvCache, batch: Batch, out: Tensor
    ) -> None:
        attend(self.runtime, q, attention, cache, batch, out)

    def route(self, logits: Tensor, router: RouterParams, experts: Tensor, weights: Tensor) -> None:
        routing.route(logits, router, experts, weights)

    def group_by_expert(self, experts: Tensor, num_experts: int) -> routing.ExpertGroups:
        return routing.group_by_expert(experts, num_experts)

    def expert_linear(
        self, x: Tensor, stack: TiledMatrix, experts: routing.ExpertGroups, out: Tensor
    ) -> None:
        matmul.multiply_experts(self.runtime, x, stack, experts, out)

    def moe_combine(self, x: Tensor, weights: Tensor | None, out: Tensor) -> None:
        routing.moe_combine(x, weights, out)

    def add_gated(self, x: Tensor, gate: Tensor, out: Tensor) -> None:
        out.addcmul_(x, gate.sigmoid().to(x.dtype))

    def scale_logits(self, logits: Tensor, scale: float, cap: float | None) -> None:
        if cap is None:
            logits.mul_(scale)
        else:
            logits.mul_(scale / cap).tanh_().mul_(cap)

    def penalize(self, logits: Tensor, sampling_batch: SamplingBatch) -> None:
        sampling.penalize(logits, sampling_batch)

    def apply_token_mask(self, logits: Tensor, allowed: Tensor) -> None:
        sampling.apply_token_mask(logits, allowed)

    def sample(
        self, logits: Tensor, sampling_batch: SamplingBatch, tokens: Tensor, logprobs: Tensor
    ) -> None:
        sampling.sample(logits, sampling_batch, tokens, logprobs)

    def write_tokens(self, tokens: Tensor, sampling_batch: SamplingBatch) -> None:
        sampling.write_tokens(tokens, sampling_batch)
