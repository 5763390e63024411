"""Brings a layer's experts to one format, since the kernels hold them as one stack."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from tgi_py.errors import Fault
from tgi_py.kernels.operands import Blocks, Code, Quantized, Weight
from tgi_py.specs.projection import Projection
from tgi_py.weights.raw_quantized import explicit_zeros

T = TypeVar("T")


class _FormatsDiffer(Fault):
    """An expert is not stored as its layer's first one is."""


def pack_alike(
    experts: Sequence[Projection],
    read: Callable[[Projection], Weight],
    pack: Callable[[Iterator[Weight]], T],
) -> T:
    """`pack` of the experts, which are read one at a time. Raises `Fault` if their formats differ.

    A weight omits zero points and a column order that are the default ones, as those of an expert
    that calibration never reached may be. If only some do, all are read again and given both.
    """
    try:
        return pack(_checked(experts, read))
    except _FormatsDiffer:
        pass
    return pack(_checked(experts, lambda expert: _explicit(read(expert))))


def _checked(
    experts: Sequence[Projection], read: Callable[[Projection], Weight]
) -> Iterator[Weight]:
    first = None
    for expert in experts:
        weight = read(expert)
        first = first or _format(weight)
        if _format(weight) != first:
            raise _FormatsDiffer(
                "quantization-unsupported",
                f"{expert.parts[0].module} is not stored in the format of "
                f"{experts[0].parts[0].module}, and a layer's experts must share one",
                "use a checkpoint that quantises all of a layer's experts alike, or the 16-bit "
                "model with --quantize int4 or int8",
            )
        yield weight


def _format(weight: Weight) -> tuple[object, ...]:
    if isinstance(weight, Tensor):
        return (weight.dtype,)
    if isinstance(weight, Blocks):
        return weight.format, weight.data.shape
    omitted = weight.zeros is None, weight.columns is None
    return weight.code, weight.codes.shape, weight.group, weight.scales.dtype, omitted


def _explicit(weight: Weight) -> Weight:
    if not isinstance(weight, Quantized) or weight.code not in (Code.INT4, Code.INT8):
        return weight
    in_order = torch.arange(weight.scales.shape[1] * weight.group, dtype=torch.int32)
    columns = in_order if weight.columns is None else weight.columns
    return replace(weight, zeros=explicit_zeros(weight), columns=columns)
