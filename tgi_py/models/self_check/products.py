"""Checks of the ops that read a matrix. Each takes its op's traced arguments.

The back end multiplies by a whole loaded matrix. The reference computes only the sampled outputs
of some of the tokens, so its work hardly grows with the model.
"""

import math
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from tgi_py.kernels.operands import LoraPart
from tgi_py.kernels.triton.tiles import FUSED_TOKENS, UNGROUPED_TOKENS
from tgi_py.models.self_check.harness import (
    SUM_EPSILONS,
    CheckedRow,
    Harness,
    Mismatch,
    Pair,
    to_host,
)
from tgi_py.models.self_check.samples import MatrixSample, sample_indices
from tgi_py.models.self_check.trace import TRACED_TOKENS, BankShape

# Tokens in a step. A quantised matrix has a fused kernel with a small tile, one with a large tile,
# and beyond `FUSED_TOKENS` a kernel that dequantises it for cuBLAS.
_DENSE_TOKENS = (1, 40)
_QUANTIZED_TOKENS = (3, 150, FUSED_TOKENS + 1)
_COMPARED_TOKENS = 64
_ROWS_PER_EXPERT = (40, 130)  # on average, which chooses the tile of a grouped matmul
_MIN_EXPERT_ROWS = 1100  # in the last case, since rows are grouped 1,024 at a time
_LORA_RANKS = (24, 3)  # more than one tile of ranks, and less than one


def _output_magnitudes(harness: Harness, sample: MatrixSample) -> Tensor:
    """[experts, rows]: the size of an output for unit normal inputs.

    It is infinite for a row that holds NaN or could overflow: a kernel is not to blame for those.
    """
    limits = torch.finfo(harness.ops.dtype)
    # Weights below the type's normal range have an absolute error, not a relative one.
    norms = sample.weights.double().norm(dim=2).float()  # in fp32, tiny weights square to zero
    size = norms + limits.tiny * math.sqrt(sample.weights.shape[2])
    if sample.bias is not None:
        size += sample.bias.abs()
    return size.where(size < limits.max / 16, math.inf)


def _pick(values: Tensor, rows: Tensor, columns: Tensor | None = None) -> Tensor:
    picked = values[rows.to(values.device)]
    return to_host(picked if columns is None else picked[:, columns.to(values.device)])


def _mark_unwritten(out: Tensor) -> None:
    out.fill_(torch.finfo(out.dtype).min)


def _expect_written(out: Tensor, case: str) -> None:
    """Checks that every output was written, since the reference computes only a sample."""
    if out.amin().item() == torch.finfo(out.dtype).min:
        raise Mismatch(f"some values were never written in {case}")


def lookup(
    harness: Harness,
    table: MatrixSample,
    ids: Tensor,
    out: Tensor,
    scale: float = 1.0,
    first: int = 0,
) -> None:
    """Checks some of the table's rows, and the ids just before and after it, which give zeros."""
    indices = sample_indices(len(table.rows), 40).flip(0)
    in_table = torch.cat([table.rows[indices], torch.tensor([-1, table.packed.outputs])])
    in_sample = torch.cat([indices, torch.tensor([-1, len(table.rows)])])
    [rows] = harness.buffers(len(in_table), out)
    harness.run(
        "lookup",
        Pair(table.packed, harness.reference.pack(table.weights[0])),
        Pair((first + in_table).to(ids.dtype).to(harness.ops.device), first + in_sample),
        rows,
        scale,
        first,
    )
    typical = F.pad(_output_magnitudes(harness, table)[0, indices], (0, 2))[:, None] * scale
    usable = typical < torch.finfo(out.dtype).max
    harness.expect(rows, typical=(typical / math.sqrt(out.shape[1])).where(usable, math.inf))


def linear(harness: Harness, x: Tensor, matrix: MatrixSample, out: Tensor) -> None:
    matrices = Pair(matrix.packed, harness.reference.pack(matrix.weights[0], matrix.bias))
    typical = _output_magnitudes(harness, matrix)[0]
    for tokens in _QUANTIZED_TOKENS if matrix.quantized else _DENSE_TOKENS:
        inputs, outputs = harness.on_device(tokens, x, out)
        _mark_unwritten(outputs)
        compared = sample_indices(tokens, _COMPARED_TOKENS)
        expected = torch.empty(len(compared), len(matrix.rows))
        harness.run(
            "linear", Pair(inputs, _pick(inputs, compared)), matrices, Pair(outputs, expected)
        )
        case = f"a product of {tokens} x {x.shape[1]} by {x.shape[1]} x {out.shape[1]}"
        harness.expect(
            Pair(_pick(outputs, compared, matrix.rows), expected), case, SUM_EPSILONS, typical
        )
        _expect_written(outputs, case)


def expert_linear(
    harness: Harness, x: Tensor, stack: MatrixSample, experts: Tensor, out: Tensor
) -> None:
    num_experts, top_k = len(stack.weights), experts.shape[1]
    rows_per_token = len(x) // TRACED_TOKENS
    stacks = Pair(
        stack.packed, harness.reference.pack_experts(stack.weights, num_experts, stack.bias)
    )
    typical = _output_magnitudes(harness, stack)
    some_rows, many_rows = (rows * num_experts for rows in _ROWS_PER_EXPERT)
    grouped = UNGROUPED_TOKENS + 1, some_rows // top_k, max(many_rows, _MIN_EXPERT_ROWS) // top_k
    for tokens in (3, *grouped):
        inputs, outputs = harness.on_device(tokens, x, out)
        _mark_unwritten(outputs)
        # Uneven, so that some experts fill several tiles and others less than one.
        scores = harness.noise(tokens, num_experts) + torch.linspace(0, 2, num_experts)
        routed = scores.topk(top_k).indices.to(experts.dtype)
        compared = sample_indices(tokens, _COMPARED_TOKENS)
        read, written = (
            (compared[:, None] * n + torch.arange(n)).flatten() for n in (rows_per_token, top_k)
        )
        expected = torch.empty(len(written), len(stack.rows))
        groups = Pair(
            harness.ops.group_by_expert(routed.to(harness.ops.device), num_experts),
            harness.reference.group_by_expert(routed[compared], num_experts),
        )
        sources = Pair(inputs, _pick(inputs, read))
        harness.run("expert_linear", sources, stacks, groups, Pair(outputs, expected))
        shape = f"{x.shape[1]} x {out.shape[1]}"
        case = f"a product of {tokens} tokens by {num_experts} experts of {shape}"
        actual = _pick(outputs, written, stack.rows)
        harness.expect(
            Pair(actual, expected), case, SUM_EPSILONS, typical[routed[compared].flatten()]
        )
        _expect_written(outputs, case)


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
        for adapter_slot, parts in adapters.items():
            bank.put(adapter_slot, parts)
    batch = harness.batch(
        [CheckedRow(0, 1, 1, adapter=0), CheckedRow(1, 1, 1), CheckedRow(2, 17, 17, adapter=2)]
    )
    source, result = harness.buffers(batch.host.shape.tokens, x, out)
    harness.run("lora", source, banks, batch, result)
    harness.expect(result, f"a layer of {inputs} x {outputs}", SUM_EPSILONS)
