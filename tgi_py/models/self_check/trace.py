"""Finds the distinct op calls of a model's step, by running the decoder on ops that only record."""

from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch, BatchShape, ImageRows
from tgi_py.kernels.ops import LoraBank, Ops
from tgi_py.models.decoder import Decoder
from tgi_py.models.self_check.samples import MatrixSample, MatrixSamples
from tgi_py.specs.caches import PoolSizes

# More than one of each, so that every buffer has its true row stride.
TRACED_TOKENS = 2
TRACED_SLOTS = 3
_ALIGNMENT = 256  # elements; neither Triton nor cuBLAS tells offsets apart beyond this


class OpCall(NamedTuple):
    """An op's name and its arguments, without the batch and the KV cache.

    Buffers are host tensors that have a step's widths, strides and aliasing, but no values. A
    matrix is a `MatrixSample`, and a LoRA bank is a `BankShape`.
    """

    op: str
    arguments: tuple[Any, ...]


class BankShape(NamedTuple):
    """The shape of a linear layer's LoRA bank, which stands in for the bank in a trace."""

    part_widths: tuple[int, ...]
    max_rank: int


class _FakeCache:
    """A placeholder for a layer's KV cache."""

    tensors = ()


class _TracingOps:
    """A stand-in for `Ops` that records each call and computes nothing."""

    device = torch.device("cpu")

    def __init__(self, dtype: torch.dtype, samples: MatrixSamples) -> None:
        self.dtype = dtype
        self.calls: list[OpCall] = []
        self._samples = samples

    def new_cache(self, *sizes: int) -> _FakeCache:
        return _FakeCache()

    new_latent_cache = new_cache

    def all_reduce(self, *arguments: Any) -> None:
        """Left out: it is NCCL's, and each rank checks itself before it joins the others."""

    all_gather_columns = all_reduce

    def group_by_expert(self, experts: Tensor, num_experts: int) -> Tensor:
        """Left out: only `expert_linear` can read its result, so that op's check calls it."""
        return experts

    def __getattr__(self, op: str) -> Callable[..., None]:
        def record(*arguments: Any) -> None:
            kept = [
                self._samples.find(argument) or argument
                for argument in arguments
                if not isinstance(argument, Batch | _FakeCache)
            ]
            if op == "attend":
                # Only `rope_store` can fill a cache, so attention's check needs that call too.
                assert self.calls[-1].op == "rope_store"
                qkv, _, angles = self.calls[-1].arguments
                kept += [qkv, angles]
            elif op == "latent_attend":  # likewise
                store = next(call for call in reversed(self.calls) if call.op == "latent_store")
                _, kv, _, angles = store.arguments
                kept += [kv, angles]
            self.calls.append(OpCall(op, tuple(kept)))

        return record


def trace(model: Decoder, samples: MatrixSamples, max_adapter_rank: int | None) -> list[OpCall]:
    """The distinct op calls of a step, in order. Without `max_adapter_rank`, LoRA is off."""
    tracer = _TracingOps(model.ops.dtype, samples)
    traced_model = model.with_ops(cast(Ops, tracer))
    if max_adapter_rank is not None:
        for linear in traced_model.linears:
            widths = tuple(part.width for part in linear.projection.parts)
            linear.bank = cast(LoraBank, BankShape(widths, max_adapter_rank))
    tokens = TRACED_TOKENS
    traced_model.reserve(tokens, TRACED_SLOTS, tokens)
    traced_model.allocate_cache(PoolSizes())
    index = torch.zeros(tokens, dtype=torch.int32)
    shape = BatchShape(tokens, 1, 1, tokens, 0, tokens, adapters=True)
    batch = Batch(shape, *(index,) * 8)
    traced_model.forward(batch)
    if model.vision:
        features = torch.empty(tokens, model.vision.width, dtype=tracer.dtype)
        traced_model.forward(
            replace(batch, images=ImageRows(features, torch.empty(tokens, 1), index))
        )
    if model.tower and model.tower.layers:
        model.tower.layers.run_on_zeros(cast(Ops, tracer), tokens)
    if model.pooler:
        for dense in (True, False):
            traced_model.pool(torch.zeros(tokens, 2, dtype=torch.int32), batch, dense)
    if model.head:
        traced_model.logits(index, batch, torch.empty(tokens, model.vocab_size))
    distinct: dict[Hashable, OpCall] = {}
    for call in tracer.calls:
        distinct.setdefault(_signature(call), call)
    return list(distinct.values())


def _signature(call: OpCall) -> Hashable:
    """Everything that can select a kernel's variant or code path. Tensors' values cannot."""
    storages = [a.untyped_storage().data_ptr() for a in call.arguments if isinstance(a, Tensor)]
    return call.op, tuple(map(storages.index, storages)), tuple(map(_describe, call.arguments))


def _describe(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        alignment = argument.storage_offset() % _ALIGNMENT
        return argument.shape, argument.stride(), alignment, argument.dtype
    if is_dataclass(argument) and not isinstance(argument, MatrixSample):
        return tuple(_describe(getattr(argument, field.name)) for field in fields(argument))
    return cast(Hashable, argument)
