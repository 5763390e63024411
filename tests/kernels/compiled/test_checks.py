"""The checks on compiled code find the faults that they are there for."""

import importlib.util
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

import triton

from tests.kernels.conformance.rig import Rig
from tests.kernels.triton.aot import compiling, frozen_variables
from tests.support.ptx import install
from tests.support.ptx.sass import find_hazards, hazards_of
from tgi_py.kernels.operands import Code
from tgi_py.kernels.triton import matmul, sampling
from tgi_py.kernels.triton.ops import TritonOps
from tgi_py.kernels.triton.runtime import TritonRuntime
from tgi_py.kernels.triton.tiles import SM_90

WGMMA = "HGMMA.64x16x16.F32.BF16 R24, R40, gdesc[UR4], R24, gsb0"
NEWER = "HGMMA.64x16x16.F32.BF16 R24, R44, gdesc[UR4], R24, gsb0"
WAIT_FOR_ALL, WAIT_FOR_OLDER = (f"WARPGROUP.DEPBAR.LE gsb0, {left:#x}" for left in (0, 1))
WRITE = "MOV R43, RZ"


@pytest.mark.parametrize(
    ("code", "faulty"),
    [
        ([WGMMA, WRITE], True),
        ([WGMMA, "LDS.128 R37, [R2]"], True),
        ([WGMMA, "MOV R44, RZ", "STS [R2], R40"], False),
        ([WGMMA.replace("R40, ", ""), WRITE], False),  # both operands in shared memory
        ([WGMMA, WAIT_FOR_ALL, WRITE], False),
        ([WGMMA, WAIT_FOR_OLDER, WRITE], True),
        ([WGMMA, NEWER, WAIT_FOR_OLDER, WRITE], False),
        ([WGMMA, "@P0 BRA 0x30", WAIT_FOR_ALL, WRITE], True),
        ([WRITE, WGMMA, WAIT_FOR_OLDER, "@P0 BRA 0x0", WAIT_FOR_ALL], True),
        ([WRITE, WGMMA, WAIT_FOR_ALL, "@P0 BRA 0x0"], False),
    ],
)
def test_a_write_is_a_hazard_until_a_wait_retires_the_wgmma(code, faulty):
    listing = "\n".join(f"/*{16 * i:04x}*/  {line} ;" for i, line in enumerate([*code, "EXIT"]))
    assert bool(find_hazards(listing)) == faulty


def mutate(module, old, new, folder):
    """A copy of a module with one piece of its source replaced."""
    source, path = Path(module.__file__).read_text(), folder / "mutant.py"
    assert source.count(old) == 1
    path.write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location("mutant", path)
    mutant = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(mutant)
    return mutant


@pytest.fixture
def runtime():
    install(90, assemble=True)  # another test may have left ptxas turned off
    return TritonRuntime(torch.device("meta"), SM_90, 132)


@pytest.fixture
def rig(runtime):
    return Rig(TritonOps(runtime, torch.bfloat16, torch.bfloat16), torch.bfloat16)


def test_the_matmul_has_hazards_without_its_wait(runtime, rig, tmp_path):
    if not triton.__version__.startswith(("3.6.", "3.7.")):
        pytest.skip("this Triton waits by itself")
    mutant = mutate(matmul, "sums *= tl.minimum(splits, 1).to(tl.float32)", "pass", tmp_path)
    matrix = rig.ops.pack(rig.quantized(Code.INT4, 512, 1024, 32))
    with compiling(90) as launched:
        mutant.multiply(runtime, rig.empty(1, 1024), matrix, rig.empty(1, 512))
    assert hazards_of(launched[0])


def test_a_variable_that_starts_as_an_alias_of_the_counter_is_frozen(rig, tmp_path):
    start = "chosen, chosen_target = tl.zeros([], tl.int32), tl.zeros([], tl.float32)"
    mutant = mutate(sampling, start, "chosen, chosen_target = first, target", tmp_path)
    with compiling(90) as launched:
        mutant.sample(
            rig.empty(1, 32_000, torch.float32),
            rig.sampling_batch([{}]),
            rig.ints([0]),
            rig.put([0.0]),
        )
    assert frozen_variables(launched[0]) == ["chosen", "chosen_target"]
