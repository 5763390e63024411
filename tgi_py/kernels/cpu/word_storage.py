"""Rounds a dense matrix to 16-bit integers, in the layout that `native.words` reads."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tgi_py.kernels.cpu import storage
from tgi_py.kernels.cpu.library import CompilationUnit
from tgi_py.kernels.cpu.memory import Arena
from tgi_py.kernels.cpu.native import linear
from tgi_py.kernels.cpu.native.cache import INT16_MAX, MAX_NORM
from tgi_py.kernels.cpu.native.words import PADDED_TO
from tgi_py.kernels.cpu.target import CpuTarget
from tgi_py.kernels.operands import Code, Quantized

WORDS_UNIT = CompilationUnit("linear", (linear,), "i16", "words")


def pack_words(
    weight: Tensor, bias: Tensor | None, target: CpuTarget, arena: Arena
) -> storage.CpuMatrix:
    depth = weight.shape[1]
    rows = F.pad(weight.float(), (0, -depth % PADDED_TO)).contiguous()
    largest = rows.abs().amax(1, keepdim=True).clamp(min=1e-12)
    scales = torch.maximum(rows.norm(dim=1, keepdim=True) / MAX_NORM, largest / INT16_MAX)
    codes = (rows / scales).round_().to(torch.int16)
    # Panels are transposed in 32-bit words, as those of any other codes are.
    as_bytes = Quantized(Code.INT8, codes.view(torch.uint8), scales, group=rows.shape[1])
    matrix = storage.pack([as_bytes], 1, bias, target, arena, WORDS_UNIT)
    return replace(matrix, panels=matrix.panels._replace(depth=depth))
