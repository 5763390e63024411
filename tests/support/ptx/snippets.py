"""Runs a few lines of hand-written PTX, for the executor's own tests."""

from torch import Tensor

from tests.support.ptx.control import run_grid
from tests.support.ptx.global_memory import Region
from tests.support.ptx.program import Program

SHARED_BYTES = 4096


def decode(body: str, tensors: int = 0) -> Program:
    """The body finds each tensor's address in %a0, %a1, ..., its thread in %t and its CTA in %c.

    It may use %p0 to %p3, the 16-bit %h0 to %h7, the 32-bit %r0 to %r31 and the 64-bit %d0 to %d7.
    """
    parameters = ", ".join(f".param .u64 tensor{i}" for i in range(tensors))
    loads = "".join(f"ld.param.u64 %a{i}, [tensor{i}];" for i in range(tensors))
    return Program(f"""
        .visible .entry snippet({parameters}) {{
        .reg .pred %p<4>; .reg .b16 %h<8>; .reg .b32 %r<32>, %t, %c; .reg .b64 %d<8>, %a<8>;
        mov.u32 %t, %tid.x; mov.u32 %c, %ctaid.x; {loads}
        {body}
        ret; }}""")


def run(body: str, *tensors: Tensor, warps: int = 1, ctas: int = 1) -> None:
    regions = [Region.dense(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
    addresses = [region.start for region in regions]
    run_grid(decode(body, len(tensors)), addresses, regions, (ctas, 1, 1), warps, SHARED_BYTES)
