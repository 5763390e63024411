"""The recurrent kernels give the same bits however a sequence is cut into rows, or drafted."""

import math
from dataclasses import replace

import pytest
import torch

from tests.kernels.conformance import test_recurrent as cases
from tests.kernels.conformance.back_ends import compare
from tests.kernels.conformance.rig import Rig
from tests.kernels.cpu.test_targets import ARM, AVX2, ELF_MACHINES, NEON, runnable
from tgi_py.kernels.batch import SHORT_ROW
from tgi_py.kernels.cpu.library import object_code
from tgi_py.kernels.cpu.native.constants import LINE_WORDS
from tgi_py.kernels.cpu.ops import CpuOps
from tgi_py.kernels.cpu.recurrent import RECURRENT_UNIT
from tgi_py.kernels.recurrent import (
    ConvParams,
    LinearAttentionParams,
    ScanState,
    SelectiveScanParams,
)
from tgi_py.specs.layers import recurrence

LENGTH = 300  # past the modulus of a log's base position
WIDTH = 600  # of the outputs; two tasks of a convolution


def conv(ops, rig):
    params = ConvParams(rig.host(4, WIDTH), rig.host(WIDTH))

    def run(x, states, batch, out):
        ops.causal_conv(x[:, :WIDTH], params, states[0], batch, out)

    return [(3 + SHORT_ROW, WIDTH)], run


def linear_attention(is_delta):
    def make(ops, rig):
        params = LinearAttentionParams(8, 2, 40, WIDTH // 8, -rig.host(8).abs() / 20, rig.host(8))

        def run(x, states, batch, out):
            v, q, k, dt, beta, _ = x.split([WIDTH, 80, 80, 8, 8, WIDTH - 176], dim=1)
            beta = beta if is_delta else None
            ops.linear_attention(q, k, v, dt, beta, params, ScanState(*states), batch, out)

        return recurrence.linear_attention_shapes(8, 40, WIDTH // 8), run

    return make


def selective_scan(ops, rig):
    params = SelectiveScanParams(-rig.host(16, WIDTH).abs() / 20, rig.host(WIDTH))

    def run(x, states, batch, out):
        inputs = *x.chunk(2, dim=1), x[:, :16], x[:, 16:32]
        ops.selective_scan(*inputs, params, ScanState(*states), batch, out)

    return recurrence.selective_scan_shapes(WIDTH, 16), run


OPS = {
    "conv": conv,
    "delta rule": linear_attention(True),
    "mamba2": linear_attention(False),
    "mamba": selective_scan,
}


def outputs(make, threads, cuts, rejected=0, neighbours=0):
    """One sequence's, in rows that end at `cuts`. Short ones also have `rejected` wrong drafts."""
    ops = CpuOps(torch.int16, threads)
    rig = Rig(ops, torch.float32)
    (shapes, run), tokens = make(ops, rig), rig.host(LENGTH, 2 * WIDTH)
    states = [torch.full((1 + neighbours, *shape), math.nan) for shape in shapes]
    table, results = torch.arange(1 + neighbours, dtype=torch.int32), []
    for step, (start, end) in enumerate(zip([0, *cuts], [*cuts, LENGTH], strict=True)):
        drafts = max(min(rejected, SHORT_ROW - (end - start)), 0)
        rows = [(1 + n, step, 1) for n in range(neighbours)] + [(0, start, end - start + drafts)]
        batch = replace(rig.batch(rows, table, padding=0), state_table=table)
        others, wrong = rig.host(neighbours, 2 * WIDTH), rig.host(drafts, 2 * WIDTH)
        x = torch.cat([others, tokens[start:end], wrong])
        out = rig.empty(len(x), WIDTH)
        run(x, states, batch, out)
        results.append(out[neighbours : neighbours + end - start])
    return torch.cat(results)


@pytest.mark.parametrize("op", OPS)
def test_rows_drafts_neighbours_and_threads_change_no_bit(op):
    whole = outputs(OPS[op], 1, [])
    assert whole.isfinite().all()
    for threads, cuts, rejected, neighbours in [
        (2, range(1, LENGTH), 0, 0),
        (2, range(3, LENGTH, 3), 5, 0),
        (3, range(8, LENGTH, 8), 0, 1),
        (2, [1, 34, 35, 44, 250, 257, 258], 7, 3),
    ]:
        assert torch.equal(outputs(OPS[op], threads, cuts, rejected, neighbours), whole)


def test_the_states_shapes_are_those_that_the_kernels_assume():
    assert (recurrence.LOG_TOKENS, recurrence.LOG_SCALARS) == (SHORT_ROW, LINE_WORDS)


@pytest.mark.slow
def test_they_compile_for_neon():
    assert object_code(RECURRENT_UNIT, NEON)[18] == ELF_MACHINES[ARM]


@pytest.mark.slow
def test_avx2_runs_them_as_the_reference_does():
    heads = (cases.attend(*each) for each in cases.HEADS.values())
    for case in (cases.convolve(136, 3, True), cases.select(72, 16), *heads):
        compare(lambda kv_dtype: runnable(AVX2), case)
