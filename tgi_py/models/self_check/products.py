"""Checks of the ops that read a matrix. Each takes its op's traced arguments.

The back end multiplies by a whole loaded matrix. The reference computes only the sampled outputs
of some of the tokens, so its work hardly grows with the model.
"""

import math
from itertools import accumulate

import torch
from torch import Tensor

from tgi_py.kernels.operands import LoraPart
from tgi_py.models.self_check.harness import SUMMED, Harness, Mismatch, Pair, Row, to_host
from tgi_py.models.self_check.samples import MatrixSample, spread
from tgi_py.models.self_check.trace import TRACED_TOKENS, BankShape

# Tokens in a step. A quantised matrix has a fused kernel with a small tile, one with a large tile,
# and beyond 256 tokens a kernel that dequantises it for cuBLAS.
_DENSE_TOKENS = (1, 40)
_QUANTIZED_TOKENS = (3, 150, 257)
_COMPARED_TOKENS = 64
# The large tile is chosen by the rows for each expert, and rows are grouped 1,024 at a time.
_ROWS_EACH_EXPERT, _LEAST_EXPERT_ROWS = 40, 1100
_LORA_RANKS = (24, 3)  # more than one tile of ranks, and less than one


def _typical(harness: Harness, sample: MatrixSample) -> Tensor:
    """[experts, rows]: the size of an output for unit normal inputs.

    It is infinite for a row that holds NaN or could overflow: that is no fault of a kernel.
    """
    limits = torch.finfo(harness.ops.dtype)
    # Weights below the type's normal range have an absolute error, not a relative one.
    size = sample.weights.norm(dim=2) + limits.tiny * math.sqrt(sample.weights.shape[2])
    if sample.bias is not None:
        size += sample.bias.abs()
    return size.where(size < limits.max / 16, math.inf)


def _pick(values: Tensor, rows: Tensor, columns: Tensor | None = None) -> Tensor:
    picked = values[rows.to(values.device)]
    return to_host(picked if columns is None else picked[:, columns.to(values.device)])


def _mark_unwritten(out: Tensor) -> None:
    out.fill_(torch.finfo(out.dtype).min)


def _expect_written(out: Tensor, step: str) -> None:
    """Covers the outputs that the reference does not compute."""
    if out.amin().item() == torch.finfo(out.dtype).min:
        raise Mismatch(f"some values were never written in {step}")


def lookup(
    harness: Harness, table: MatrixSample, ids: Tensor, out: Tensor, scale: float = 1.0
) -> None:
    which = spread(len(table.rows), 40).flip(0)
    [rows] = harness.buffers(len(which), out)
    harness.run(
        "lookup",
        Pair(table.packed, harness.reference.pack(table.weights[0])),
        Pair(table.rows[which].to(ids.dtype).to(harness.ops.device), which),
        rows,
        scale,
    )
    typical = _typical(harness, table)[0, which, None] * scale
    usable = typical < torch.finfo(out.dtype).max
    harness.expect(rows, typical=(typical / math.sqrt(out.shape[1])).where(usable, math.inf))


def linear(harness: Harness, x: Tensor, matrix: MatrixSample, out: Tensor) -> None:
    matrices = Pair(matrix.packed, harness.reference.pack(matrix.weights[0], matrix.bias))
    typical = _typical(harness, matrix)[0]
    for tokens in _QUANTIZED_TOKENS if matrix.quantized else _DENSE_TOKENS:
        inputs, outputs = harness.on_device(tokens, x, out)
        _mark_unwritten(outputs)
        compared = spread(tokens, _COMPARED_TOKENS)
        want = torch.empty(len(compared), len(matrix.rows))
        harness.run("linear", Pair(inputs, _pick(inputs, compared)), matrices, Pair(outputs, want))
        step = f"a product of {tokens} x {x.shape[1]} by {x.shape[1]} x {out.shape[1]}"
        harness.expect(Pair(_pick(outputs, compared, matrix.rows), want), step, SUMMED, typical)
        _expect_written(outputs, step)


def expert_linear(
    harness: Harness, x: Tensor, stack: MatrixSample, experts: Tensor, out: Tensor
) -> None:
    count, chosen, rows_each = len(stack.weights), experts.shape[1], len(x) // TRACED_TOKENS
    stacks = Pair(stack.packed, harness.reference.pack_experts(stack.weights, count))
    typical = _typical(harness, stack)
    for tokens in (2, max(_ROWS_EACH_EXPERT * count, _LEAST_EXPERT_ROWS) // chosen):
        inputs, outputs = harness.on_device(tokens, x, out)
        _mark_unwritten(outputs)
        # Uneven, so that some experts fill several tiles and others less than one.
        scores = harness.noise(tokens, count) + torch.linspace(0, 2, count)
        routed = scores.topk(chosen).indices.to(experts.dtype)
        compared = spread(tokens, _COMPARED_TOKENS)
        read, written = (
            (compared[:, None] * each + torch.arange(each)).flatten()
            for each in (rows_each, chosen)
        )
        want = torch.empty(len(written), len(stack.rows))
        harness.run(
            "expert_linear",
            Pair(inputs, _pick(inputs, read)),
            stacks,
            Pair(routed.to(harness.ops.device), routed[compared]),
            Pair(outputs, want),
        )
        step = f"a product of {tokens} tokens by {count} experts of {x.shape[1]} x {out.shape[1]}"
        got = _pick(outputs, written, stack.rows)
        harness.expect(Pair(got, want), step, SUMMED, typical[routed[compared].flatten()])
        _expect_written(outputs, step)


def lora(harness: Harness, x: Tensor, shape: BankShape, out: Tensor) -> None:
    inputs, outputs = x.shape[1], out.shape[1]

    def factor(rows: int, columns: int) -> Tensor:
        # Scaled by a power of two, so that products stay near 1 and no value is rounded.
        return harness.noise(rows, columns).mul_(2.0 ** -round(math.log2(columns) / 2))

    def part(start: int, width: int, rank: int, dora: bool) -> LoraPart:
        rank = min(rank, shape.max_rank)
        gain, shift = (1 + harness.noise(width) / 4, harness.noise(width)) if dora else (None, None)
        return LoraPart(start, factor(rank, inputs), factor(width, rank), gain, shift)

    spans = list(zip(accumulate(shape.part_widths, initial=0), shape.part_widths, strict=False))
    adapters = {
        0: [part(*spans[-1], _LORA_RANKS[1], dora=False)],
        2: [part(*span, _LORA_RANKS[0], dora=True) for span in spans],
    }
    sides = harness.ops, harness.reference
    banks = Pair(*(ops.new_lora_bank(3, inputs, outputs, shape.max_rank) for ops in sides))
    for bank in banks:
        for slot, parts in adapters.items():
            bank.put(slot, parts)
    batch = harness.batch([Row(0, 1, 1, adapter=0), Row(1, 1, 1), Row(2, 17, 17, adapter=2)])
    source, result = harness.buffers(batch.host.shape.tokens, x, out)
    harness.run("lora", source, banks, batch, result)
    harness.expect(result, f"a layer of {inputs} x {outputs}", SUMMED)
