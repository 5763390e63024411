"""Primitives for the thread pool: atomic operations, waiting, and calling a kernel."""

from llvmlite import ir

from tgi_py.kernels.cpu.native.emit import (
    I32,
    I64,
    KERNEL,
    VOID,
    Builder,
    PointerValue,
    Value,
    call_function,
    to_scalar,
)
from tgi_py.kernels.cpu.native.language import primitive


@primitive
def load_acquire(b: Builder, p: PointerValue) -> Value:
    return b.load_atomic(p.address, "acquire", 8, typ=I64)


@primitive
def store_release(b: Builder, p: PointerValue, value: Value) -> None:
    b._insert(ir.StoreAtomicInstr(b.block, to_scalar(b, value), p.address, "release", 8))


@primitive
def compare_and_swap(b: Builder, p: PointerValue, old: Value, new: Value) -> Value:
    """Returns whether `p` held `old`, and so now holds `new`."""
    return b.extract_value(b.cmpxchg(p.address, old, new, "acq_rel", "acquire"), 1)


@primitive
def atomic_add(b: Builder, p: PointerValue, value: Value) -> Value:
    """Returns what was there before."""
    return b.atomic_rmw("add", p.address, to_scalar(b, value), "seq_cst")


@primitive
def pause(b: Builder, isa: str) -> None:
    if isa == "neon":
        call_function(b, "llvm.aarch64.isb", VOID, I32(15))
    else:
        call_function(b, "llvm.x86.sse2.pause", VOID)


@primitive
def sched_yield(b: Builder) -> None:
    call_function(b, "sched_yield", I32)


@primitive
def call_kernel(
    b: Builder, entry: Value, arguments: PointerValue, task: Value, scratch: PointerValue
) -> None:
    target = b.inttoptr(entry, KERNEL.as_pointer())
    b.call(target, [arguments.address, to_scalar(b, task), scratch.address])
