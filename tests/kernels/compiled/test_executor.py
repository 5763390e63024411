"""The PTX executor under Triton's launches: it finds the faults that the interpreter cannot."""

import re

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from tests.support import ptx
from tests.support.ptx import ExecutionError


@pytest.fixture
def device():
    return ptx.install(90)


@triton.jit
def _find_block(masses, size, target, out, ALIASED: tl.constexpr, BLOCK: tl.constexpr):
    """The sampler's search for the block in which the running mass passes the target."""
    first = tl.zeros([], tl.int32)
    found = first if ALIASED else tl.zeros([], tl.int32)
    while (first < size) & (target >= 0):
        mass = tl.sum(tl.load(masses + first + tl.arange(0, BLOCK)))
        if mass > 0:
            found = first
        target -= mass
        first += BLOCK
    tl.store(out, found)


def test_a_loop_that_the_compiler_drops_gives_the_wrong_token(device):
    masses, out = torch.zeros(1024), torch.empty(1, dtype=torch.int32)
    masses[[5, 768]] = 0.5
    _find_block[(1,)](masses, 1024, 0.7, out, ALIASED=False, BLOCK=256)
    assert out.item() == 768
    _find_block[(1,)](masses, 1024, 0.7, out, ALIASED=True, BLOCK=256)
    assert out.item() == 0, "this Triton no longer drops the loop"


@triton.jit
def _product(a, b, out, steps):
    i, k = tl.arange(0, 64), tl.arange(0, 32)
    sums = tl.zeros([64, 64], tl.float32)
    for step in range(steps):
        left = tl.load(a + i[:, None] * 32 * steps + step * 32 + k[None, :])
        sums = tl.dot(left, tl.load(b + (step * 32 + k[:, None]) * 64 + i[None, :]), sums)
    tl.store(out + i[:, None] * 64 + i[None, :], sums)


@pytest.mark.parametrize(
    ("removed", "message"),
    [(r"bar(rier)?\.sync\s+0;", "shared race"), (r"cp\.async\.wait_group\s+\d+;", "its wait")],
    ids=["barriers", "waits"],
)
@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma")])
def test_a_product_races_once_its_ptx_is_stripped(capability, instruction, removed, message):
    device, generator = ptx.install(capability), torch.Generator().manual_seed(0)
    a, b = (torch.randint(-8, 8, s, generator=generator).half() for s in ((64, 160), (160, 64)))
    arguments = {"a": a, "b": b, "out": torch.empty(64, 64), "steps": 5}
    _product[(1,)](**arguments)
    assert torch.equal(arguments["out"], a.float() @ b.float())
    (kernel,) = device.launched
    assert instruction in kernel.asm["ptx"]
    with pytest.raises(ExecutionError, match=message):
        device.execute(kernel, (1,), arguments, re.sub(removed, "", kernel.asm["ptx"]))


@triton.jit
def _scaled_product(a, b, out, steps):
    """Its left operand is computed, so wgmma reads it from registers."""
    i = tl.arange(0, 64)
    tile, sums = i[:, None] * 64 + i[None, :], tl.zeros([64, 64], tl.float32)
    for step in range(steps):
        left = tl.load(a + step * 4096 + tile).to(tl.float16) * 2
        sums = tl.dot(left, tl.load(b + step * 4096 + tile), sums)
    tl.store(out + tile, sums)


def test_the_next_step_of_a_loop_must_not_overwrite_a_wgmmas_registers(device):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randint(-8, 8, (2, 4, 64, 64), generator=generator, dtype=torch.int8)
    arguments = {"a": a, "b": b.half(), "out": torch.empty(64, 64), "steps": 4}
    kernel = _scaled_product.run(**arguments, grid=(1,), warmup=True)

    def waiting_for_all_but(groups):
        return re.sub(r"(wgmma\.wait_group\S+)\s+\d+", rf"\1 {groups}", kernel.asm["ptx"])

    device.execute(kernel, (1,), arguments, waiting_for_all_but(0))
    assert torch.equal(arguments["out"], (2 * a.float() @ b.float()).sum(0))
    with pytest.raises(ExecutionError, match="register operand is changed in flight"):
        device.execute(kernel, (1,), arguments, waiting_for_all_but(9))


@triton.jit(do_not_specialize=["count", "stride"])
def _sum_rows(x, stride, count, out):
    i = tl.arange(0, 128)
    total = tl.sum(tl.load(x + tl.program_id(0) * stride + i, i < count, other=0))
    tl.store(out + tl.program_id(0), total)


def test_a_read_past_a_views_end_fails_even_within_its_storage(device):
    x, out = torch.ones(128)[:100], torch.empty(1)
    _sum_rows[(1,)](x, 0, 100, out)
    assert out.item() == 100
    with pytest.raises(ExecutionError, match=r"_sum_rows: .*out of bounds.* offset 400 .*ld\."):
        _sum_rows[(1,)](x, 0, 101, out)


def test_a_read_between_a_views_rows_fails(device):
    x, out = torch.ones(2, 128)[:, :100], torch.empty(2)
    _sum_rows[(2,)](x, 128, 100, out)
    assert out.tolist() == [100, 100]
    with pytest.raises(ExecutionError, match="out of bounds"):
        _sum_rows[(1,)](x, 128, 101, out)


@triton.jit
def _copy_through(table, out):
    source = tl.multiple_of(tl.load(table).to(tl.pointer_type(tl.float32)), 16)
    tl.store(out + tl.arange(0, 512), tl.load(source + tl.arange(0, 512)))


def test_a_tensor_in_an_address_table_is_in_bounds_while_it_lives(device):
    source, out = torch.arange(512.0), torch.empty(512)
    table = torch.tensor([source.data_ptr()])
    _copy_through[(1,)](table, out)
    assert torch.equal(out, source)
    del source
    with pytest.raises(ExecutionError, match="out of bounds"):
        _copy_through[(1,)](table, out)


def test_a_false_promise_of_alignment_fails(device):
    source = torch.zeros(513)[1:]
    with pytest.raises(ExecutionError, match="misaligned"):
        _copy_through[(1,)](torch.tensor([source.data_ptr()]), torch.empty(512))


def test_programs_that_overwrite_each_others_input_race(device):
    x = torch.ones(128)
    with pytest.raises(ExecutionError, match="global race between programs"):
        _sum_rows[(2,)](x, 0, 128, x)


def test_a_grid_that_cuda_would_refuse_fails(device):
    with pytest.raises(ExecutionError, match="grid"):
        _sum_rows[1, 65_536](torch.ones(128), 0, 128, torch.empty(1))


def test_kernels_without_a_cubin_are_cached_apart():
    kernels = []
    for assemble in (False, True):
        ptx.install(90, assemble)
        kernels.append(_sum_rows[(1,)](torch.ones(128), 0, 128, torch.empty(1)))
    assert [kernel.asm["cubin"].startswith(b"\x7fELF") for kernel in kernels] == [False, True]
    folders = {kernel.metadata_group["_sum_rows.ptx"].rsplit("/", 2)[0] for kernel in kernels}
    assert len(folders) == 2
