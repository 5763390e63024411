"""Packs bf16 matrices into 12 bits a weight, in the layout that `native.compact` reads."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tgi_py.kernels.cpu.launcher import Launcher
from tgi_py.kernels.cpu.library import CompilationUnit, load
from tgi_py.kernels.cpu.memory import Arena
from tgi_py.kernels.cpu.native import compact, linear
from tgi_py.kernels.cpu.native.constants import COMPACT_LINE
from tgi_py.kernels.cpu.native.tiles import MatrixArgs
from tgi_py.kernels.cpu.storage import CpuMatrix, count_panels, pack_bias
from tgi_py.kernels.cpu.target import CpuTarget
from tgi_py.kernels.operands import Weight

COMPACT_UNIT = CompilationUnit("linear", (linear, compact), "bf16", "compact")

MIN_WEIGHTS = 1 << 16  # a smaller matrix is too small a part of a step
_MAX_ESCAPES = 0.003  # as a share of the weights; each costs as much as 16 other weights or more
_SAMPLE_SIDE = 128  # rows and columns from which a matrix's table is chosen
_CHUNK_WEIGHTS = 1 << 24  # encoded at a time; the list of escapes has untouched room for them all


def _table(weight: Tensor) -> tuple[Tensor, float]:
    """0 and the 15 commonest other high bytes, and the share of the weights that have none."""
    rows, columns = (slice(0, None, max(n // _SAMPLE_SIDE, 1)) for n in weight.shape)
    high = (weight[rows, columns].view(torch.int16) >> 8).flatten() & 255
    counts = torch.bincount(high, minlength=256)
    table = torch.cat([torch.zeros(1, dtype=torch.long), counts[1:].topk(15).indices + 1])
    return table.to(torch.uint8), 1 - counts[table].sum().item() / len(high)


def is_compactable(weight: Weight, target: CpuTarget) -> bool:
    return (
        target.tiling.compacts_bf16
        and isinstance(weight, Tensor)
        and weight.dtype == torch.bfloat16
        and weight.numel() >= MIN_WEIGHTS
        and weight.shape[1] % 4 == 0
        and _table(weight)[1] <= _MAX_ESCAPES
    )


def pack_compact(
    weights: Iterable[Tensor],
    count: int,
    bias: Tensor | None,
    target: CpuTarget,
    arena: Arena,
    launch: Launcher,
) -> CpuMatrix:
    """Copies `count` weights of one shape, one at a time."""
    library, width = load(COMPACT_UNIT, target), target.tiling.panel
    tables, escapes = [], []
    for index, weight in enumerate(weights):
        if index == 0:
            outputs, depth = weight.shape
            num_panels, panel_bytes = count_panels(outputs, target), depth // 4 * COMPACT_LINE
            stack = arena.zeros((count * num_panels, panel_bytes), torch.uint8)
            counts = torch.zeros(1 + count * num_panels, dtype=torch.int32)
            chunk_panels = min(max(_CHUNK_WEIGHTS // (depth * width), 1), num_panels)
            found = torch.empty(chunk_panels, depth * width, 2, dtype=torch.int32)
        table, _ = _table(weight)
        tables.append(table.view(torch.float32).expand(num_panels, -1))
        for number, rows in enumerate(weight.split(chunk_panels * width)):
            first, panels = index * num_panels + number * chunk_panels, -(-len(rows) // width)
            dense = rows if rows.stride(1) == 1 else rows.contiguous()
            own_counts = counts[1 + first :][:panels]
            arguments = dense, len(rows), depth, table, stack[first:], found, own_counts
            size = depth * width
            launch(library[compact.compact_panel], panels, size, *arguments, scratch=size // 2)
            most = int(own_counts.max())
            escapes.append(found[:panels, :most][torch.arange(most) < own_counts[:, None]])

    tensors = stack, None, None, torch.cat(tables), pack_bias(bias, count)
    sizes = outputs, depth, 0, 0, COMPACT_LINE, panel_bytes
    lists = torch.cat(escapes), counts.cumsum(0, dtype=torch.int32)
    return CpuMatrix(COMPACT_UNIT, library, MatrixArgs(*tensors, *sizes, *lists), None, count)
