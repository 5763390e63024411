"""Packs matrices of GGUF blocks into panels."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tgi_py.kernels.cpu import block_layout
from tgi_py.kernels.cpu.launcher import Launcher
from tgi_py.kernels.cpu.library import CompilationUnit, load
from tgi_py.kernels.cpu.memory import Arena
from tgi_py.kernels.cpu.native import linear, repack
from tgi_py.kernels.cpu.native.constants import INPUT_GROUP
from tgi_py.kernels.cpu.native.tiles import MatrixArgs
from tgi_py.kernels.cpu.storage import CpuMatrix, count_panels, pack_bias
from tgi_py.kernels.cpu.target import CpuTarget
from tgi_py.kernels.operands import Blocks

REPACK_UNIT = CompilationUnit("repack", (repack,))


def blocks_unit(name: str) -> CompilationUnit:
    return CompilationUnit("linear", (linear,), name, "blocks")


def _repack(weight: Blocks, panels: Tensor, target: CpuTarget, launch: Launcher) -> None:
    form, data = weight.format, weight.data
    lines, terms = block_layout.moves(form, target.dot)
    launch(
        load(REPACK_UNIT, target)[repack.repack],
        *panels.shape,
        *(data if data.stride(1) == 1 else data.contiguous(), len(data)),
        *(weight.width // form.size, form.nbytes, lines, len(lines), terms, panels),
        scratch=(form.nbytes // 4 + 1) * target.tiling.panel,
    )


def pack_blocks(
    weights: Iterable[Blocks],
    count: int,
    bias: Tensor | None,
    target: CpuTarget,
    arena: Arena,
    launch: Launcher,
) -> CpuMatrix:
    """Copies `count` weights of one shape, format and order of columns, one at a time."""
    for index, weight in enumerate(weights):
        if index == 0:
            form, outputs, depth = weight.format, len(weight.data), weight.width
            num_panels = count_panels(outputs, target)
            panel_bytes = depth // form.size * block_layout.packed_bytes(form) * target.tiling.panel
            stack = arena.zeros((count * num_panels, panel_bytes), torch.uint8)
        _repack(weight, stack[index * num_panels :][:num_panels], target, launch)

    tensors = stack, None, None, block_layout.byte_table(form, target.dot), pack_bias(bias, count)
    sizes = outputs, depth, form.group, 0, panel_bytes // (depth // INPUT_GROUP), panel_bytes
    columns = None if weight.columns is None else weight.columns.int().clone().expand(count, -1)
    unit = blocks_unit(form.name)
    return CpuMatrix(unit, load(unit, target), MatrixArgs(*tensors, *sizes), columns, count)
