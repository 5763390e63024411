"""The schemes of `--quantize`: each rounds dense rows, with no calibration."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from tgi_py.kernels.operands import Code
from tgi_py.specs.quantization import QuantScheme
from tgi_py.weights.raw_quantized import NIBBLES, RawQuantized, pack_nibbles

# bitsandbytes' tables: quantiles of the normal distribution, and a float with 2 exponent bits.
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
FP4 = tuple(sorted(s * v / 12 for s in (-1, 1) for v in (0, 0.0625, 2, 3, 4, 6, 8, 12)))
_TABLES = {"bitsandbytes-nf4": NF4, "bitsandbytes-fp4": FP4}
_STEPS = 1 << 14  # on each side of 0, in the grid that maps a value to its nearest table entry

# From fp32 [rows, groups, group size], which it may overwrite, to codes and scales.
Rounder = Callable[[Tensor, QuantScheme], tuple[Tensor, Tensor]]


def _largest(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, keepdim=True)


def _inverse(scales: Tensor) -> Tensor:
    return scales.float().reciprocal().nan_to_num_(0.0, 0.0, 0.0)


def _int8(groups: Tensor, scheme: QuantScheme) -> tuple[Tensor, Tensor]:
    scales = _largest(groups) / 127
    scales = scales.half() if scheme.group else scales
    codes = groups.mul_(_inverse(scales)).round_().clamp_(-127, 127)
    return codes.to(torch.int8).view(torch.uint8), scales


def _int4(groups: Tensor, scheme: QuantScheme) -> tuple[Tensor, Tensor]:
    # The range -8..7 is lopsided, so the sign of the scale gives -8 to the largest weight.
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    codes = (groups * _inverse(torch.where(high > -low, high, low) / -8)).round_().clamp_(-8, 7)
    # Then the scale that fits those codes best.
    fit = (groups * codes).sum(-1, keepdim=True) / codes.square().sum(-1, keepdim=True).clamp_(1)
    return codes.add_(8).to(torch.uint8), fit.half()


def _fp8(groups: Tensor, scheme: QuantScheme) -> tuple[Tensor, Tensor]:
    most = torch.finfo(torch.float8_e4m3fn).max
    scales = _largest(groups) / most
    codes = groups.mul_(_inverse(scales)).clamp_(-most, most).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scales


@cache
def _nearest(table: tuple[float, ...], device: torch.device) -> Tensor:
    values = torch.tensor(table)
    centres = (torch.arange(-_STEPS, _STEPS + 1) + 0.5) / _STEPS
    return torch.bucketize(centres, (values[1:] + values[:-1]) / 2).to(device, torch.uint8)


def _table4(groups: Tensor, scheme: QuantScheme) -> tuple[Tensor, Tensor]:
    # A look-up in a fine grid is many times quicker than a search for each weight.
    scales = _largest(groups)
    cells = groups.mul_(_inverse(scales) * _STEPS).add_(_STEPS).int().clamp_(0, 2 * _STEPS)
    codes = _nearest(_TABLES[scheme.name], groups.device).index_select(0, cells.flatten())
    return codes.view(groups.shape), scales


_ROUNDERS: dict[str, tuple[Code, Rounder]] = {
    "int8": (Code.INT8, _int8),
    "int4": (Code.INT4, _int4),
    "eetq": (Code.INT8, _int8),
    "bitsandbytes": (Code.INT8, _int8),
    "bitsandbytes-nf4": (Code.TABLE4, _table4),
    "bitsandbytes-fp4": (Code.TABLE4, _table4),
    "fp8": (Code.FP8, _fp8),
}


def quantize(
    bands: Iterable[Tensor], shape: tuple[int, int], scheme: QuantScheme, device: torch.device
) -> RawQuantized:
    """Rounds a matrix on `device`, as its rows arrive. The result is on the host."""
    code, rounder = _ROUNDERS[scheme.name]
    outputs, inputs = shape
    group = scheme.group or inputs
    count = -(-inputs // group)
    # On a CPU the temporaries should stay in its cache; a GPU wants few, large launches.
    step = max(1, (1 << 17 if device.type == "cpu" else 1 << 24) // inputs)
    codes = torch.empty(outputs, count * group // (2 if code in NIBBLES else 1), dtype=torch.uint8)
    scales, start = [], 0
    for rows in chain.from_iterable(band.to(device).split(step) for band in bands):
        rows = rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if inputs % group:
            rows = F.pad(rows, (0, -inputs % group))
        rounded, scale = rounder(rows.view(-1, count, group), scheme)
        rounded = rounded.flatten(1)
        codes[start : start + len(rows)] = pack_nibbles(rounded) if code in NIBBLES else rounded
        scales.append(scale.flatten(1).cpu())
        start += len(rows)
    table = torch.tensor(_TABLES[scheme.name]) if code is Code.TABLE4 else None
    return RawQuantized(code, codes, torch.cat(scales), group, table=table)
