"""Quantisation at load (`--quantize`): round-to-nearest, with no calibration."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from tgi_py.kernels.operands import Code
from tgi_py.kernels.packed import RowQuantizer
from tgi_py.specs.quantization import QuantScheme
from tgi_py.weights.raw_quantized import FOUR_BIT_CODES, RawQuantized, pack_nibbles

# bitsandbytes' tables: quantiles of the normal distribution, and a float with 2 exponent bits.
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
FP4 = tuple(sorted(s * v / 12 for s in (-1, 1) for v in (0, 0.0625, 2, 3, 4, 6, 8, 12)))
_TABLES = {"bitsandbytes-nf4": NF4, "bitsandbytes-fp4": FP4}
# Cells on each side of 0, in the grid that maps a value to its nearest table entry.
_GRID_STEPS = 1 << 14
_MAX_THREADS = 8  # more would mostly wait for the GIL

# From fp32 [rows, groups, group size], which it may overwrite, to codes and scales.
Quantizer = Callable[[Tensor, QuantScheme], tuple[Tensor, Tensor]]


def _absmax(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, keepdim=True)


def _inverse(scales: Tensor) -> Tensor:
    """1 / scales, with 0 for a group of zeros."""
    return scales.float().reciprocal().nan_to_num_(0.0, 0.0, 0.0)


def _int8(groups: Tensor, scheme: QuantScheme) -> tuple[Tensor, Tensor]:
    scales = _absmax(groups) / 127
    scales = scales.half() if scheme.group else scales
    codes = groups.mul_(_inverse(scales)).round_().clamp_(-127, 127)
    return codes.to(torch.int8).view(torch.uint8), scales


def _int4(groups: Tensor, scheme: QuantScheme) -> tuple[Tensor, Tensor]:
    # The range -8..7 is asymmetric, so the scale's sign is chosen to map the largest
    # magnitude to -8.
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    codes = (groups * _inverse(torch.where(high > -low, high, low) / -8)).round_().clamp_(-8, 7)
    # The stored scale is the least-squares fit to those codes.
    scales = (groups * codes).sum(-1, keepdim=True) / codes.square().sum(-1, keepdim=True).clamp_(1)
    return codes.add_(8).to(torch.uint8), scales.half()


def _fp8(groups: Tensor, scheme: QuantScheme) -> tuple[Tensor, Tensor]:
    max_value = torch.finfo(torch.float8_e4m3fn).max
    scales = _absmax(groups) / max_value
    codes = groups.mul_(_inverse(scales)).clamp_(-max_value, max_value).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scales


@cache
def _nearest_code_grid(table: tuple[float, ...], device: torch.device) -> Tensor:
    """For each cell of a uniform grid over [-1, 1], the index of the nearest entry of `table`."""
    values = torch.tensor(table)
    centres = (torch.arange(-_GRID_STEPS, _GRID_STEPS + 1) + 0.5) / _GRID_STEPS
    return torch.bucketize(centres, (values[1:] + values[:-1]) / 2).to(device, torch.uint8)


def _table4(groups: Tensor, scheme: QuantScheme) -> tuple[Tensor, Tensor]:
    # A look-up in a fine grid is many times quicker than a search for each weight.
    scales = _absmax(groups)
    cells = (
        groups.mul_(_inverse(scales) * _GRID_STEPS)
        .add_(_GRID_STEPS)
        .int()
        .clamp_(0, 2 * _GRID_STEPS)
    )
    codes = _nearest_code_grid(_TABLES[scheme.name], groups.device).index_select(0, cells.flatten())
    return codes.view(groups.shape), scales


_QUANTIZERS: dict[str, tuple[Code, Quantizer]] = {
    "int8": (Code.INT8, _int8),
    "int4": (Code.INT4, _int4),
    "eetq": (Code.INT8, _int8),
    "bitsandbytes": (Code.INT8, _int8),
    "bitsandbytes-nf4": (Code.TABLE4, _table4),
    "bitsandbytes-fp4": (Code.TABLE4, _table4),
    "fp8": (Code.FP8, _fp8),
}


def quantize(
    row_chunks: Iterable[Tensor],
    shape: tuple[int, int],
    scheme: QuantScheme,
    device: torch.device,
    native: RowQuantizer | None = None,
) -> RawQuantized:
    """Quantises a matrix on `device`, a chunk of rows at a time. The result is on the host."""
    code, quantizer = _QUANTIZERS[scheme.name]
    outputs, inputs = shape
    group = scheme.group or inputs
    num_groups = -(-inputs // group)
    codes = torch.empty(
        outputs, num_groups * group // (2 if code in FOUR_BIT_CODES else 1), dtype=torch.uint8
    )
    has_half_scales = scheme.group and scheme.scale_bits == 16
    scales = torch.empty(outputs, num_groups, dtype=torch.half if has_half_scales else torch.float)
    table = torch.tensor(_TABLES[scheme.name]) if code is Code.TABLE4 else None
    raw = RawQuantized(code, codes, scales, group, table=table)

    if native and native.takes(inputs, group):
        grid = None if table is None else _nearest_code_grid(_TABLES[scheme.name], device)
        for rows, chunk in _numbered(row_chunks):
            native(chunk, code, grid, codes[rows], scales[rows])
        return raw

    def quantize_rows(rows: Tensor, out: Tensor, out_scales: Tensor) -> None:
        rows = rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if inputs % group:
            rows = F.pad(rows, (0, -inputs % group))
        rounded, scale = quantizer(rows.view(-1, num_groups, group), scheme)
        rounded = rounded.flatten(1)
        out[:] = pack_nibbles(rounded) if code in FOUR_BIT_CODES else rounded
        out_scales[:] = scale.flatten(1)

    # On a CPU the temporaries should stay in its cache; a GPU wants few, large launches.
    rows_per_pass = max(1, (1 << 17 if device.type == "cpu" else 1 << 24) // inputs)
    with _parallel_map(device) as map_passes:
        for rows, chunk in _numbered(row_chunks):
            operands = chunk.to(device), codes[rows], scales[rows]
            list(map_passes(quantize_rows, *(x.split(rows_per_pass) for x in operands)))
    return raw


def _numbered(row_chunks: Iterable[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk, with the rows of the matrix that it holds."""
    start = 0
    for chunk in row_chunks:
        yield slice(start, start := start + len(chunk)), chunk


@contextmanager
def _parallel_map(device: torch.device) -> Iterator[Callable[..., Iterator[Tensor]]]:
    """A `map` that gives each of torch's threads whole passes.

    torch would split every small op among them, and spin until the last had done its part. On
    busy cores that takes a time slice for each op.
    """
    num_threads = torch.get_num_threads()
    if device.type != "cpu" or num_threads == 1:
        yield map
        return
    torch.set_num_threads(1)  # threads that start now inherit it
    try:
        with ThreadPoolExecutor(min(num_threads, _MAX_THREADS), "quantize") as pool:
            yield pool.map
    finally:
        torch.set_num_threads(num_threads)
