"""GGUF's block formats in the fused kernels: their words of codes, and how a step is decoded.

The codes' low 2 or 4 bits and their high 1 or 2 lie in separate words, in one order of columns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def to_words(codes: Tensor, bits: int, thread_columns: int) -> Tensor:
    """From uint8 [steps, outputs, step], one code in each byte, to int32 [steps, outputs, words].

    The order is that of `weights._to_words`.
    """
    steps, outputs = codes.shape[:2]
    by_thread = codes.reshape(steps, outputs, -1, 4, thread_columns).transpose(2, 3)
    low = 4 if bits >= 4 else 2
    planes = []
    for start, count in ((0, low), (low, bits - low))[: 1 + (bits > low)]:
        fields = by_thread >> start & (1 << count) - 1
        halves = fields.reshape(steps, outputs, -1, 16 // count, 2).transpose(3, 4)
        shifts = torch.arange(0, 8, count, dtype=torch.uint8, device=codes.device)
        packed = halves.reshape(steps, outputs, -1, 8 // count) << shifts
        planes.append(packed.sum(-1, dtype=torch.uint8))
    return torch.cat(planes, dim=2).view(torch.int32)


@triton.jit
def _load_pairs(words: tl.tensor, BITS: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """[rows, STEP / 2] fields of this many bits, one in each half of a word."""
    pairs = tl.load(words[:, None] + tl.arange(0, STEP * BITS // 32)[None, :])
    pairs = tl.join(pairs, pairs >> 8)
    pairs = tl.join(pairs, pairs >> 4)
    if BITS <= 2:
        pairs = tl.join(pairs, pairs >> 2)
    if BITS == 1:
        pairs = tl.join(pairs, pairs >> 1)
    return pairs.reshape(words.shape[0], STEP // 2) & ((1 << BITS) - 1) * 0x00010001


@triton.jit
def _by_group(
    of_blocks: tl.tensor,
    factors: tl.tensor,
    step: tl.tensor,
    outputs: tl.tensor,
    n: tl.tensor,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """A step's scales or offsets, in fp32 [rows, GROUPS, 1]. A K-quant's block is two steps."""
    groups = n[:, None, None] * GROUPS + tl.arange(0, GROUPS)[None, :, None]
    first = step * outputs * GROUPS
    if factors is None:
        values = tl.load(of_blocks + first + groups).to(tl.float32)
    else:
        of_block = tl.load(of_blocks + step // 2 * outputs + n[:, None, None]).to(tl.float32)
        values = of_block * tl.load(factors + first + groups).to(tl.float32)
    return values


@triton.jit
def load_blocks(
    matrix: tl.tuple,
    expert: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUPS: tl.constexpr,
    THREAD_COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """One step of the rows `n`, as fp32 [rows, STEP]."""
    codes, scales, _, table, outputs, steps, offsets, subscales, suboffsets = matrix
    ROWS: tl.constexpr = n.shape[0]
    LOW: tl.constexpr = 4 if BITS >= 4 else 2
    WORDS: tl.constexpr = STEP * BITS // 32
    stacked_step = (expert * steps + step).to(tl.int64)
    words = codes + stacked_step * outputs * WORDS + n * WORDS
    pairs = _load_pairs(words, LOW, STEP)
    if BITS > LOW:
        pairs |= _load_pairs(words + STEP * LOW // 32, BITS - LOW, STEP) << LOW
    if table is None:
        pairs |= 0x64006400  # 1024 + code, in fp16
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    halves = halves.reshape(ROWS, 4, STEP // 4 // THREAD_COLUMNS, THREAD_COLUMNS)
    halves = halves.permute(0, 2, 1, 3).reshape(ROWS, GROUPS, STEP // GROUPS)
    if table is None:
        centred = halves.to(tl.float16, bitcast=True) - tl.cast(1024 + ZERO, tl.float16)
        values = centred.to(tl.float32)
    else:
        entries = tl.load(table + expert * 16 + tl.arange(0, 16))
        values = tl.gather(entries, halves.to(tl.int32).reshape(ROWS * STEP), 0)
        values = values.reshape(halves.shape)
    values *= _by_group(scales, subscales, stacked_step, outputs, n, GROUPS)
    if offsets is not None:
        values += _by_group(offsets, suboffsets, stacked_step, outputs, n, GROUPS)
    return values.reshape(ROWS, STEP)
