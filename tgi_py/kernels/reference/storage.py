"""The reference's weights, KV cache and adapters."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

import torch
from torch import Tensor

from tgi_py.kernels.blocks import dequantize_blocks
from tgi_py.kernels.operands import Blocks, Code, LoraPart, Quantized, Weight


def dequantize(weight: Quantized) -> Tensor:
    """fp32 [outputs, stored width]; `columns` is left to the caller."""
    codes = weight.codes
    if weight.code in (Code.INT4, Code.TABLE4):
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
    match weight.code:
        case Code.INT8:
            values = codes.view(torch.int8).float()
        case Code.FP8:
            values = codes.view(torch.float8_e4m3fn).float()
        case Code.INT4:
            values = codes.float() - (8 if weight.zeros is None else 0)
        case Code.TABLE4:
            assert weight.table is not None
            values = weight.table[codes.long()]
    groups = values.unflatten(1, (-1, weight.group))
    if weight.zeros is not None:
        groups = groups - weight.zeros[..., None]
    return (groups * weight.scales.float()[..., None]).flatten(1)


def _tensors(weight: Quantized | Blocks) -> dict[str, Tensor]:
    values = {f.name: getattr(weight, f.name) for f in fields(weight)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)


class PlainMatrix:
    """A weight in the form that it was given, dequantised each time that it is used."""

    def __init__(self, weight: Weight, bias: Tensor | None, device: torch.device) -> None:
        self.bias = None if bias is None else _copy(bias, device)
        self.weight: Weight
        if isinstance(weight, Tensor):
            self.weight = _copy(weight, device)
            stored = [self.weight]
        else:
            copies = {name: _copy(value, device) for name, value in _tensors(weight).items()}
            self.weight = replace(weight, **copies)  # type: ignore[arg-type]
            stored = list(copies.values())
        self.outputs = len(stored[0])
        self.nbytes = sum(t.nbytes for t in stored) + (0 if bias is None else bias.nbytes)

    def values(self) -> Tensor:
        if isinstance(self.weight, Blocks):
            return dequantize_blocks(self.weight)
        return self.weight if isinstance(self.weight, Tensor) else dequantize(self.weight)

    def apply(self, x: Tensor) -> Tensor:
        if isinstance(self.weight, Quantized) and self.weight.columns is not None:
            x = x[:, self.weight.columns]
        y = (x @ self.values().to(x.dtype).T).float()
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True)
class PlainExperts:
    """The same projection of every expert in a MoE layer."""

    experts: list[PlainMatrix]

    @property
    def outputs(self) -> int:
        return self.experts[0].outputs

    @property
    def nbytes(self) -> int:
        return sum(expert.nbytes for expert in self.experts)


@dataclass(frozen=True)
class PlainCache:
    """One layer's keys and values, as [blocks, block size, 2, KV heads, head size].

    It may hold vectors of any other shape for each token, such as latents.
    """

    values: Tensor
    scales: Tensor | None  # of an 8-bit cache: fp32, with a last dimension of 1

    @classmethod
    def empty(
        cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> "PlainCache":
        scales = torch.empty(*shape[:-1], 1, device=device) if dtype.itemsize == 1 else None
        return cls(torch.empty(shape, dtype=dtype, device=device), scales)

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.values] if self.scales is None else [self.values, self.scales]

    def write(self, indices: Tensor, kv: Tensor) -> None:
        dtype = self.values.dtype
        if self.scales is not None:
            max_value = torch.finfo(dtype).max if dtype.is_floating_point else 127
            scales = kv.abs().amax(-1, keepdim=True).clamp(min=1e-30) / max_value
            self.scales.flatten(0, 1)[indices] = scales
            kv = (kv / scales).clamp(-max_value, max_value)
            kv = kv if dtype.is_floating_point else kv.round()
        # As bytes, since float8 cannot be indexed on every device.
        self.values.view(torch.uint8).flatten(0, 1)[indices] = kv.to(dtype).view(torch.uint8)

    def read(self, indices: Tensor) -> Tensor:
        kv = self.values.view(torch.uint8).flatten(0, 1)[indices].view(self.values.dtype).float()
        return kv if self.scales is None else kv * self.scales.flatten(0, 1)[indices]


@dataclass(frozen=True)
class PlainBank:
    """One linear layer's resident adapters, by adapter slot."""

    device: torch.device
    adapters: dict[int, list[LoraPart]] = field(default_factory=dict)

    def put(self, adapter_slot: int, parts: Sequence[LoraPart]) -> int:
        def move(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else _copy(tensor, self.device)

        self.adapters[adapter_slot] = [
            LoraPart(
                p.start,
                _copy(p.a, self.device),
                _copy(p.b, self.device),
                move(p.gain),
                move(p.shift),
            )
            for p in parts
        ]
        return sum(t.nbytes for p in parts for t in (p.a, p.b, p.gain, p.shift) if t is not None)

    def clear(self, adapter_slot: int) -> None:
        self.adapters.pop(adapter_slot, None)
