"""The kernels for GGUF's block formats, at every tile height and for other processors."""

import pytest
import torch

from tests.kernels.conformance.test_blocks import FORMATS
from tests.kernels.cpu import test_targets as targets
from tests.support.blocks import gguf_values, random_blocks
from tgi_py.kernels.cpu.blocks import blocks_unit
from tgi_py.kernels.cpu.library import object_code
from tgi_py.kernels.cpu.ops import CpuOps
from tgi_py.kernels.cpu.target import CpuTarget

# One of each kind of code: unsigned with offsets, in two parts, signed, and from a table.
KINDS = ["Q4_K", "Q6_K", "Q8_0", "IQ4_XS"]
NO_DOT = CpuTarget(targets.ARM, "cortex-a72", ("+neon",))


def product(ops, name, heights):
    generator = torch.Generator().manual_seed(0)
    matrix = ops.pack(random_blocks(name, 75, 512, generator))
    x, out = torch.randn(sum(heights), 512, generator=generator), torch.empty(sum(heights), 75)
    for rows, to in zip(x.split(heights), out.split(heights), strict=True):
        ops.linear(rows, matrix, to)
    return out


@pytest.mark.parametrize("name", FORMATS)
def test_a_rows_result_does_not_depend_on_its_batch(name):
    ops = CpuOps(torch.int16, 2)
    assert torch.equal(product(ops, name, [1, 2, 3, 4, 5, 6]), product(ops, name, [21]))


@pytest.mark.parametrize("name", FORMATS)
def test_the_largest_products_do_not_overflow(name):
    """On AVX2 they are summed in 16 bits. Each output has all its codes at one extreme."""
    ops, weight = CpuOps(torch.int16, 2), random_blocks(name, 3, 256)
    form, x, out = weight.format, torch.ones(2, 256), torch.empty(2, 3)
    blocks, x[1] = weight.data.view(3, -1, form.nbytes), -1
    code_bytes = sorted({bits.byte for index in range(form.size) for bits in form.codes(index)})
    blocks[..., code_bytes] = torch.tensor([0, 255, 127], dtype=torch.uint8).view(3, 1, 1)
    ops.linear(x, ops.pack(weight), out)
    values = gguf_values(weight)
    assert ((out - x @ values.T).abs() <= 1e-5 * values.abs().sum(1)).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_avx2_multiplies_exactly_as_the_host_does(name):
    avx2, host = targets.runnable(targets.AVX2), CpuOps(torch.int16, 2)
    assert torch.equal(product(avx2, name, [1, 7]), product(host, name, [1, 7]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "name"),
    [
        *((target, name) for target in (targets.AVX512, targets.NEON) for name in KINDS),
        *((target, "Q6_K") for target in (targets.SKYLAKE, targets.ALDER_LAKE, NO_DOT)),
    ],
    ids=lambda value: getattr(value, "cpu", value),
)
def test_compiles(target, name):
    assert object_code(blocks_unit(name), target)[18] == targets.ELF_MACHINES[target.triple]
