"""Launches the kernel that quantises weights at load."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_py.kernels.cpu.launcher import Launcher
from tgi_py.kernels.cpu.library import CompilationUnit, load
from tgi_py.kernels.cpu.native import quantize
from tgi_py.kernels.cpu.storage import CODE_KINDS
from tgi_py.kernels.cpu.target import CpuTarget
from tgi_py.kernels.operands import Code

_DTYPES = {torch.float16: quantize.FP16, torch.bfloat16: quantize.BF16}


@dataclass(frozen=True, slots=True)
class CpuQuantizer:
    """The CPU's `RowQuantizer`."""

    target: CpuTarget
    launch: Launcher

    def takes(self, inputs: int, group: int) -> bool:
        return inputs % group == 0 and group % quantize.SPAN == 0

    def __call__(
        self, rows: Tensor, code: Code, code_of_cell: Tensor | None, codes: Tensor, scales: Tensor
    ) -> None:
        rows = (rows if rows.dtype in _DTYPES else rows.float()).contiguous()
        groups, group = scales.shape[1], rows.shape[1] // scales.shape[1]
        assert code is not Code.INT4 or group == quantize.SPAN
        first_cells, grid_steps = None, 0
        if code_of_cell is not None:
            all_codes = torch.arange(16, dtype=torch.uint8)
            first_cells = torch.searchsorted(code_of_cell, all_codes, out_int32=True)
            grid_steps = len(code_of_cell) // 2
        library = load(CompilationUnit("quantize", (quantize,), CODE_KINDS[code]), self.target)
        self.launch(
            library[quantize.quantize_weights],
            *rows.shape,
            *(rows, _DTYPES.get(rows.dtype, quantize.FP32), groups, group),
            *(first_cells, grid_steps, codes, scales, scales.dtype == torch.float16),
        )
