"""An adapter's tensors, module by module, and their arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tgi_py.errors import Fault
from tgi_py.protocol.lora_payload import LoraTarget, TensorLocation, unpack
from tgi_py.protocol.request import LoraMerge
from tgi_py.weights.raw_quantized import take_rows


@dataclass(frozen=True, slots=True)
class LoraWeights:
    """As `core.adapter.Target`."""

    a: Tensor | None
    b: Tensor | None
    scale: float
    b_bias: Tensor | None = None
    magnitude: Tensor | None = None
    bias: Tensor | None = None
    weight: Tensor | None = None

    @property
    def moves_bias(self) -> bool:
        return self.bias is not None or self.b_bias is not None

    def rows(self, rows: Sequence[range]) -> "LoraWeights":
        def take(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else take_rows(tensor, rows)

        return LoraWeights(
            self.a,
            take(self.b),
            self.scale,
            *map(take, (self.b_bias, self.magnitude, self.bias, self.weight)),
        )

    def new_bias(self, old: Tensor) -> Tensor:
        bias = (old if self.bias is None else self.bias).float()
        return bias if self.b_bias is None else bias + self.scale * self.b_bias.float()

    def added_to(self, weight: Tensor) -> Tensor:
        if self.a is None or self.b is None:
            return weight.float()
        return torch.addmm(weight.float(), self.b.float(), self.a.float(), alpha=self.scale)

    def merge_into(self, weight: Tensor) -> Tensor:
        merged = self.added_to(weight if self.weight is None else self.weight)
        if self.magnitude is not None:
            merged *= (self.magnitude / merged.norm(dim=1))[:, None]
        return merged.to(weight.dtype)


def read_adapter(payload: bytes) -> dict[str, LoraWeights]:
    """The changes by `module_key`, with the bundle's members merged."""
    bundle, data = unpack(payload)
    by_module: dict[str, dict[int, LoraWeights]] = {}
    for index, member in enumerate(bundle.members):
        for module, target in member.targets.items():
            by_module.setdefault(module, {})[index] = _change(target, data[index])
    if bundle.merge is None:
        return {module: changes[0] for module, changes in by_module.items()}
    generator = torch.Generator().manual_seed(bundle.seed)
    return {name: _merge(changes, bundle.merge, generator) for name, changes in by_module.items()}


def all_finite(values: Tensor) -> bool:
    """In one pass, where `isfinite().all()` takes five."""
    return all(math.isfinite(end.item()) for end in values.aminmax())


def _change(target: LoraTarget, data: memoryview) -> LoraWeights:
    stored = target.a, target.b, target.b_bias, target.magnitude, target.bias, target.weight
    a, b, *extras = (_tensor(each, data) if each else None for each in stored)
    return LoraWeights(a, b, target.scale, *extras)


def _tensor(stored: TensorLocation, data: memoryview) -> Tensor:
    dtype: torch.dtype = getattr(torch, stored.dtype)
    strides = stored.strides and tuple(step * dtype.itemsize for step in stored.strides)
    bits = np.ndarray(stored.shape, f"<i{dtype.itemsize}", data, stored.offset, strides)
    values = torch.from_numpy(bits.copy()).view(dtype)
    if not all_finite(values):
        found = "The adapter's weights hold NaN or infinity"
        raise Fault("adapter-damaged", found, "train or upload it again")
    return values


def _merge(
    changes: dict[int, LoraWeights], merge: LoraMerge, generator: torch.Generator
) -> LoraWeights:
    """LoRAX's way: the A's are merged, and then the B's, each with the request's weights."""
    weights = torch.tensor([merge.weights[index] for index in changes])[:, None, None]
    members = list(changes.values())
    a = torch.stack([c.a.float() for c in members if c.a is not None])
    b = torch.stack([c.b.float() * c.scale for c in members if c.b is not None])
    a, b = (_combine(factors, weights, merge, generator) for factors in (a, b))
    return replace(members[0], a=a, b=b, scale=1.0)


def _combine(
    factors: Tensor, weights: Tensor, merge: LoraMerge, generator: torch.Generator
) -> Tensor:
    if merge.strategy == "ties":
        flat = factors.flatten(1)
        largest = flat.abs().topk(int(merge.density * flat.shape[1])).indices
        factors = (
            torch.zeros_like(flat).scatter(1, largest, flat.gather(1, largest)).view_as(factors)
        )
    elif merge.strategy != "linear":
        kept = torch.rand(factors.shape, generator=generator) < merge.density
        factors = factors * kept / merge.density
    if not merge.strategy.endswith("ties"):
        return (factors * weights).sum(0)
    votes = factors if merge.majority_sign_method == "total" else factors.sign()
    agrees = factors.sign() == torch.where(votes.sum(0) >= 0, 1, -1)
    return (factors * weights * agrees).sum(0) / agrees.sum(0).clamp(min=1)
