"""Runs the PTX that Triton compiles on CPU tensors, and checks what a GPU leaves undefined.

`install` hooks it under every Triton launch (device). A kernel is parsed (parse) and decoded once
into closures (program, decode, and the instructions in *_ops and tensor_cores). Batches of CTAs
then run in lockstep, one numpy element for each thread (control, threads).

It raises `ExecutionError` for an access that is out of bounds or misaligned, a race on global or
shared memory, cp.async data or a wgmma's operands touched in flight, a divergent barrier, and any
instruction or modifier that it does not model. Registers and shared memory start as all ones.

It stops at PTX, so it knows nothing of ptxas (for which see sass), timing or the error of
approximate instructions. It follows the PTX ISA, and has not been compared with a GPU.
"""

from tests.support.ptx.device import Device, install
from tests.support.ptx.errors import ExecutionError

__all__ = ["Device", "ExecutionError", "install"]
