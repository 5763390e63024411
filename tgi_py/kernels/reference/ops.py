"""Each op's arithmetic, in fp32. Unlike the other back ends, it reads values on the host."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tgi_py.kernels.batch import Batch, SamplingBatch
from tgi_py.kernels.operands import AttentionParams, NormParams, RouterParams, Weight
from tgi_py.kernels.ops import Ops
from tgi_py.kernels.reference import recurrent, routing, sampling
from tgi_py.kernels.reference.attention import attend_row, cache_indices, rotate
from tgi_py.kernels.reference.encoder import ReferenceEncoderOps
from tgi_py.kernels.reference.latent import ReferenceLatentOps
from tgi_py.kernels.reference.storage import PlainBank, PlainCache, PlainExperts, PlainMatrix
from tgi_py.kernels.runtime import EagerRuntime
from tgi_py.specs.activation import Activation

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Activation.TANH: torch.tanh,
    Activation.RELU: F.relu,
    Activation.RELU_SQUARED: lambda x: F.relu(x).square(),
    Activation.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
}


def _normalize(x: Tensor, norm: NormParams) -> Tensor:
    x = x.float()
    if norm.centered:
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight
    return x if norm.bias is None else x + norm.bias


class ReferenceOps(ReferenceEncoderOps, ReferenceLatentOps, Ops):
    """`Ops` in plain torch, on any device."""

    name = "reference"
    causal_conv = staticmethod(recurrent.causal_conv)
    linear_attention = staticmethod(recurrent.linear_attention)
    selective_scan = staticmethod(recurrent.selective_scan)

    def __init__(
        self,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        kv_dtype: torch.dtype | None = None,
        block_size: int = 16,
        memory_fraction: float = 1.0,
    ) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.kv_dtype = kv_dtype or dtype
        self.block_size = block_size
        self.runtime = EagerRuntime(self.device, memory_fraction)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> PlainMatrix:
        return PlainMatrix(weight, bias, self.device)

    def pack_experts(
        self, weights: Iterable[Weight], count: int, bias: Tensor | None = None
    ) -> PlainExperts:
        biases = [None] * count if bias is None else bias.unbind()
        return PlainExperts([self.pack(*each) for each in zip(weights, biases, strict=True)])

    def new_cache(self, blocks: int, kv_heads: int, head_size: int) -> PlainCache:
        shape = (blocks, self.block_size, 2, kv_heads, head_size)
        return PlainCache.empty(shape, self.kv_dtype, self.device)

    def new_lora_bank(
        self, adapter_slots: int, inputs: int, outputs: int, max_rank: int
    ) -> PlainBank:
        return PlainBank(self.device)

    def read_tokens(self, batch: Batch, out: Tensor) -> None:
        out.copy_(torch.where(batch.slots < 0, 0, batch.history[batch.slots, batch.positions]))

    def lookup(
        self, table: PlainMatrix, ids: Tensor, out: Tensor, scale: float = 1.0, first: int = 0
    ) -> None:
        rows = (ids - first).clamp(0, table.outputs - 1)
        values = table.values()[rows].float() * scale
        out.copy_(values.where((rows == ids - first)[:, None], 0))

    def gather(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        out.copy_(x[index])

    def linear(self, x: Tensor, matrix: PlainMatrix, out: Tensor) -> None:
        out.copy_(matrix.apply(x))

    def lora(self, x: Tensor, bank: PlainBank, batch: Batch, out: Tensor) -> None:
        for adapter_slot in set(batch.adapters.tolist()):
            tokens = batch.adapters == adapter_slot
            for part in bank.adapters.get(adapter_slot, ()):
                columns = slice(part.start, part.start + len(part.b))
                y = out[tokens, columns] + x[tokens].float() @ part.a.float().T @ part.b.float().T
                y = y if part.gain is None else y * part.gain
                y = y if part.shift is None else y + part.shift
                out[tokens, columns] = y.to(out.dtype)

    def add(self, x: Tensor, out: Tensor, scale: float = 1.0) -> None:
        out.add_(x, alpha=scale)

    def norm(self, x: Tensor, norm: NormParams, out: Tensor) -> None:
        out.copy_(_normalize(x, norm))

    def add_norm(
        self, x: Tensor, residual: Tensor, norm: NormParams, out: Tensor, scale: float = 1.0
    ) -> None:
        self.add(x, residual, scale)
        self.norm(residual, norm, out)

    def norm_heads(self, x: Tensor, norm: NormParams) -> None:
        x.copy_(_normalize(x.unflatten(1, (-1, norm.weight.shape[-1])), norm).flatten(1))

    def sum_squares(self, x: Tensor, scale: float, out: Tensor) -> None:
        out.copy_(x.float().square().sum(1, keepdim=True) * scale)

    def norm_slice(self, mean_squares: Tensor, norm: NormParams, x: Tensor) -> None:
        x.copy_(x * (mean_squares + norm.eps).rsqrt() * norm.weight)

    def rescale(self, factor: Tensor, x: Tensor) -> None:
        x.copy_(x * factor)

    def activate(
        self, x: Tensor, activation: Activation, out: Tensor, limit: float | None = None
    ) -> None:
        width = out.shape[1]
        gate, up = x[:, :width].float(), x[:, width:].float()
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
        y = _ACTIVATIONS[activation](gate)
        out.copy_(y if x.shape[1] == width else y * up)

    def sigmoid_gate(self, gate: Tensor, x: Tensor) -> None:
        x.copy_(x * gate.float().sigmoid())

    def angles(
        self, frequencies: Tensor, batch: Batch, out: Tensor, axes: Tensor | None = None
    ) -> None:
        rows = frequencies[batch.slots.clamp(min=0)]
        positions = batch.positions[:, None]
        if axes is not None:
            assert batch.rope_offsets is not None
            positions = positions + batch.rope_offsets[:, axes]
        theta = positions.float() * rows[:, :-1]
        out.copy_(torch.cat([theta.cos(), theta.sin()], dim=1) * rows[:, -1:])

    def rope_store(
        self,
        qkv: Tensor,
        attention: AttentionParams,
        angles: Tensor | None,
        cache: PlainCache,
        batch: Batch,
    ) -> None:
        heads = qkv.to(torch.float32, copy=True).unflatten(1, (-1, attention.head_size))
        if attention.clip is not None:
            heads.clamp_(-attention.clip, attention.clip)
        if angles is not None:
            rotate(heads[:, : attention.heads + attention.kv_heads], angles, attention.paired)
        if scaling := attention.query_scaling:
            periods = (batch.positions + scaling.offset) // scaling.period
            heads[:, : attention.heads] *= 1 + scaling.beta * periods[:, None, None].log1p()
        qkv.copy_(heads.flatten(1))
        if heads.shape[1] == attention.heads:
            return
        real = batch.slots >= 0
        indices = cache_indices(batch, self.block_size, batch.slots[real], batch.positions[real])
        cache.write(indices, heads[real, attention.heads :].unflatten(1, (2, attention.kv_heads)))

    def attend(
        self, q: Tensor, attention: AttentionParams, cache: PlainCache, batch: Batch, out: Tensor
    ) -> None:
        starts, last = batch.row_starts.tolist(), batch.attends_until(attention.sees_ahead)
        for row, slot in enumerate(batch.row_slots.tolist()):
            if starts[row] == starts[row + 1]:
                continue
            tokens = slice(starts[row], starts[row + 1])
            length = int(batch.row_lengths[row])
            # Blocks before the first token's window may have been freed.
            first = length - (starts[row + 1] - starts[row]) + 1 - (attention.window or length)
            positions = torch.arange(max(first, 0), length, device=self.device)
            kv = cache.read(cache_indices(batch, self.block_size, slot, positions))
            queries = q[tokens].float().unflatten(1, (-1, attention.head_size))
            out[tokens] = attend_row(queries, kv, positions, last[tokens], attention).flatten(1)

    def route(self, logits: Tensor, router: RouterParams, experts: Tensor, weights: Tensor) -> None:
        chosen, chosen_weights = routing.route(logits, router, experts.shape[1])
        experts.copy_(chosen)
        weights.copy_(chosen_weights)

    def expert_linear(self, x: Tensor, stack: PlainExperts, experts: Tensor, out: Tensor) -> None:
        x = x.repeat_interleave(len(out) // len(x), dim=0)
        for expert in set(experts.flatten().tolist()):
            routed = experts.flatten() == expert
            out[routed] = stack.experts[expert].apply(x[routed]).to(out.dtype)

    def moe_combine(self, x: Tensor, weights: Tensor | None, out: Tensor) -> None:
        terms = x.float().unflatten(0, (len(out), -1))
        out.copy_((terms if weights is None else terms * weights[..., None]).sum(1))

    def add_gated(self, x: Tensor, gate: Tensor, out: Tensor) -> None:
        out.copy_(out + gate.sigmoid() * x)

    def scale_logits(self, logits: Tensor, scale: float, cap: float | None) -> None:
        logits.mul_(scale)
        if cap is not None:
            logits.div_(cap).tanh_().mul_(cap)

    def penalize(self, logits: Tensor, sampling_batch: SamplingBatch) -> None:
        for row, slot in enumerate(sampling_batch.slots.tolist()):
            if slot >= 0:
                history = sampling_batch.history[slot, : int(sampling_batch.lengths[row])]
                sampling_params = sampling_batch.sampling_params[row].tolist()
                sampling.penalize(
                    logits[row], sampling_params, history, int(sampling_batch.penalty_start[row])
                )

    def apply_token_mask(self, logits: Tensor, allowed: Tensor) -> None:
        ids = torch.arange(logits.shape[1], device=self.device)
        logits.masked_fill_((allowed[:, ids // 32] >> ids % 32) & 1 == 0, -math.inf)

    def sample(
        self, logits: Tensor, sampling_batch: SamplingBatch, tokens: Tensor, logprobs: Tensor
    ) -> None:
        for row, sampling_params in enumerate(sampling_batch.sampling_params.tolist()):
            tokens[row], logprobs[row] = sampling.sample(logits[row], sampling_params)

    def write_tokens(self, tokens: Tensor, sampling_batch: SamplingBatch) -> None:
        real = sampling_batch.slots >= 0
        cells = sampling_batch.slots[real], sampling_batch.lengths[real]
        sampling_batch.history[cells] = tokens[real]
