"""LoRA weights: read from a payload, and merged with each other or into a base weight."""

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
    """An adapter's tensors for one module. The fields are those of `LoraTarget`, loaded."""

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
        """The weights for these output rows of the module."""

        def take(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else take_rows(tensor, rows)

        return LoraWeights(
            self.a,
            take(self.b),
            self.scale,
            *map(take, (self.b_bias, self.magnitude, self.bias, self.weight)),
        )

    def new_bias(self, base_bias: Tensor) -> Tensor:
        """The module's bias with the adapter applied, in fp32."""
        bias = (base_bias if self.bias is None else self.bias).float()
        return bias if self.b_bias is None else bias + self.scale * self.b_bias.float()

    def added_to(self, weight: Tensor) -> Tensor:
        """weight + scale * B @ A, in fp32."""
        if self.a is None or self.b is None:
            return weight.float()
        return torch.addmm(weight.float(), self.b.float(), self.a.float(), alpha=self.scale)

    def merge_into(self, weight: Tensor) -> Tensor:
        """The module's weight with the adapter merged in, DoRA's magnitude included."""
        merged = self.added_to(weight if self.weight is None else self.weight)
        if self.magnitude is not None:
            merged *= (self.magnitude / merged.norm(dim=1))[:, None]
        return merged.to(weight.dtype)


def read_adapter(payload: bytes) -> dict[str, LoraWeights]:
    """An adapter's weights by `module_key`. A payload of several adapters is merged into one."""
    header, data = unpack(payload)
    by_module: dict[str, dict[int, LoraWeights]] = {}
    for index, member in enumerate(header.members):
        for module, target in member.targets.items():
            by_module.setdefault(module, {})[index] = _read_target(target, data[index])
    if header.merge is None:
        return {module: by_member[0] for module, by_member in by_module.items()}
    generator = torch.Generator().manual_seed(header.seed)
    return {
        name: _merge(by_member, header.merge, generator) for name, by_member in by_module.items()
    }


def all_finite(values: Tensor) -> bool:
    """Whether no value is NaN or infinite. It takes one pass; `isfinite().all()` takes five."""
    return all(math.isfinite(end.item()) for end in values.aminmax())


def _read_target(target: LoraTarget, data: memoryview) -> LoraWeights:
    locations = target.a, target.b, target.b_bias, target.magnitude, target.bias, target.weight
    a, b, *extras = (_read_tensor(location, data) if location else None for location in locations)
    return LoraWeights(a, b, target.scale, *extras)


def _read_tensor(location: TensorLocation, data: memoryview) -> Tensor:
    dtype: torch.dtype = getattr(torch, location.dtype)
    strides = location.strides and tuple(step * dtype.itemsize for step in location.strides)
    bits = np.ndarray(location.shape, f"<i{dtype.itemsize}", data, location.offset, strides)
    values = torch.from_numpy(bits.copy()).view(dtype)
    if not all_finite(values):
        problem = "The adapter's weights hold NaN or infinity"
        raise Fault("adapter-damaged", problem, "train or upload it again")
    return values


def _merge(
    by_member: dict[int, LoraWeights], merge: LoraMerge, generator: torch.Generator
) -> LoraWeights:
    """Merges adapters as LoRAX does: the A matrices and the B matrices separately, weighted."""
    weights = torch.tensor([merge.weights[index] for index in by_member])[:, None, None]
    members = list(by_member.values())
    a = torch.stack([member.a.float() for member in members if member.a is not None])
    b = torch.stack([member.b.float() * member.scale for member in members if member.b is not None])
    a, b = (_combine(factors, weights, merge, generator) for factors in (a, b))
    return replace(members[0], a=a, b=b, scale=1.0)


def _combine(
    factors: Tensor, weights: Tensor, merge: LoraMerge, generator: torch.Generator
) -> Tensor:
    """Merges factors [adapters, rows, columns] by the linear, TIES or DARE strategy."""
    if merge.strategy == "ties":  # keep the largest magnitudes
        flat = factors.flatten(1)
        largest = flat.abs().topk(int(merge.density * flat.shape[1])).indices
        factors = (
            torch.zeros_like(flat).scatter(1, largest, flat.gather(1, largest)).view_as(factors)
        )
    elif merge.strategy != "linear":  # DARE: drop at random, and rescale
        kept = torch.rand(factors.shape, generator=generator) < merge.density
        factors = factors * kept / merge.density
    if not merge.strategy.endswith("ties"):
        return (factors * weights).sum(0)
    # TIES: average only the values that have the majority's sign.
    votes = factors if merge.majority_sign_method == "total" else factors.sign()
    agrees = factors.sign() == torch.where(votes.sum(0) >= 0, 1, -1)
    return (factors * weights * agrees).sum(0) / agrees.sum(0).clamp(min=1)
