"""bf16 matrices in 12 bits a weight."""

import pytest
import torch

from tests.kernels.cpu.test_targets import AVX2, runnable
from tgi_py.kernels.cpu import compact_storage


@pytest.fixture
def ops():
    return runnable(AVX2)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_outliers(outputs, inputs, seed=0):
    """Odd rows and columns are not sampled for the table, so these are sure to be escapes."""
    weight = randn(outputs, inputs, seed=seed) * 0.02
    weight[1, 1::2], weight[3::14, 5], weight[-1, -1], weight[4] = 1e-12, 300, -70, 0
    return weight.bfloat16()


def pack(ops, *arguments):
    matrix = ops.pack_experts(*arguments)
    assert matrix.unit.method == "compact"
    return matrix


def test_every_bf16_comes_back_exactly(ops, monkeypatch):
    monkeypatch.setattr(compact_storage, "_MAX_ESCAPES", 1)
    monkeypatch.setattr(compact_storage, "_CHUNK_WEIGHTS", 10_000)
    order = torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0))
    weight = order.to(torch.int16).view(torch.bfloat16).view(256, 256)
    out = torch.empty(256, 256)
    ops.lookup(pack(ops, [weight], 1), torch.arange(256, dtype=torch.int32), out)
    torch.testing.assert_close(out, weight.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_matmul_uses_the_exact_weights(ops, transposed):
    weight, out = with_outliers(300, 260), torch.empty(260, 300)
    matrix = pack(ops, [weight.T.contiguous().T if transposed else weight], 1)
    ops.linear(torch.eye(260), matrix, out)
    assert torch.equal(out, weight.float().T) and len(matrix.panels.escapes) > 150


def test_a_row_does_not_depend_on_its_batch(ops):
    weight, bias, x = with_outliers(300, 260), randn(300), randn(36, 260)
    matrix, together, apart = pack(ops, [weight], 1, bias), *torch.empty(2, 36, 300)
    ops.linear(x, matrix, together)
    for rows, out in zip(x.split([*range(1, 9)]), apart.split([*range(1, 9)]), strict=True):
        ops.linear(rows, matrix, out)
    assert torch.equal(together, apart)
    torch.testing.assert_close(together, x @ weight.float().T + bias, rtol=1e-5, atol=1e-5)


def test_each_expert_has_its_own_table_and_escapes(ops):
    weights = [with_outliers(300, 260, seed) * 64.0**seed for seed in range(3)]
    experts = torch.tensor([2, 0, 1, 2, 2, 1, 2], dtype=torch.int32)[:, None]
    inputs, out = [5, 259, 1, 0, 3, 5, 259], torch.empty(7, 300)
    ops.expert_linear(torch.eye(260)[inputs], pack(ops, iter(weights), 3), experts, out)
    expected = [weights[expert][:, k] for expert, k in zip(experts, inputs, strict=True)]
    assert torch.equal(out, torch.stack(expected).float())


def test_it_takes_three_quarters_of_the_memory(ops):
    weight = randn(512, 1024).bfloat16()
    assert pack(ops, [weight], 1).nbytes < 0.76 * weight.nbytes


def test_weights_of_all_sizes_stay_in_16_bits(ops):
    weight = randn(256, 256) * torch.logspace(-20, 20, 256)
    assert ops.pack(weight.bfloat16()).unit.method == "dense"
