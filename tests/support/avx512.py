"""The CPU kernels as they are built for an Ice Lake, on a host that has only AVX2.

Tile shapes, layouts and code paths are AVX-512's. LLVM splits the wide vectors, and the five
AVX-512 instructions that kernels name are spelt in AVX2 here, by Intel's definitions. So this shows
that the kernels are right, though not that LLVM compiles them rightly for AVX-512, nor their speed.
"""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from llvmlite import ir

from tgi_py.kernels.cpu import library
from tgi_py.kernels.cpu.native import instructions
from tgi_py.kernels.cpu.native.emit import I8, I16, I32, concatenate, shuffle
from tgi_py.kernels.cpu.ops import CpuOps
from tgi_py.kernels.cpu.target import CpuTarget, host

FEATURES = ("+avx2", "+fma", "+f16c", "+avx512f", "+avx512bw", "+avx512dq", "+avx512vl")
native, in_order = instructions._instruction, instructions._in_order


@dataclass(frozen=True)
class EmulatedTarget(CpuTarget):
    # Part of the key under which object files are cached.
    emulation: str = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

    def machine(self):
        return host().machine()


def pmaddwd(b, x, y):
    return native(b, "x86.avx2.pmadd.wd", 8, [I32, I16, I16], x, y)


def vpdpbusd(b, sums, unsigned, signed):
    shorts = ir.VectorType(I16, 2 * sums.type.count)
    eight = shorts([I16(8)] * shorts.count)
    u, s = b.bitcast(unsigned, shorts), b.bitcast(signed, shorts)
    for u_high, s_high in [(u, s), (b.shl(u, eight), b.shl(s, eight))]:
        halves = b.lshr(u_high, eight), b.ashr(s_high, eight)
        sums = b.add(sums, pmaddwd(b, *(b.bitcast(half, sums.type) for half in halves)))
    return sums


def vpermd(b, table, index):
    parts = []
    for start in range(0, index.type.count, 16):
        own = shuffle(b, index, range(start, start + 16))
        low, high = (
            native(b, "x86.avx2.permd", 8, [I32] * 3, shuffle(b, table, [*half, *half]), own)
            for half in (range(start, start + 8), range(start + 8, start + 16))
        )
        is_high = b.icmp_unsigned("!=", b.and_(own, own.type([I32(8)] * 16)), own.type(None))
        parts.append(b.select(is_high, high, low))
    return concatenate(b, parts)


IN_AVX2 = {
    "vpdpbusd.512": vpdpbusd,
    "vpdpwssd.512": lambda b, sums, x, y: b.add(sums, pmaddwd(b, x, y)),
    "pmaddw.d.512": pmaddwd,
    "permvar.si.512": vpermd,
    "pshuf.b.512": lambda b, *args: native(b, "x86.avx2.pshuf.b", 8, [I8] * 3, *args),
}


def instruction(b, name, lanes, elements, *args):
    if name.startswith("x86.avx512."):
        return IN_AVX2[name.removeprefix("x86.avx512.")](b, *args)
    return native(b, name, lanes, elements, *args)


@functools.cache
def install():
    compile_unit = library.compile_unit

    def compile_emulated(unit, target):
        with pytest.MonkeyPatch.context() as patch:
            if isinstance(target, EmulatedTarget):
                patch.setattr(instructions, "_instruction", instruction)
                patch.setattr(instructions, "_in_order", lambda b, sums, _: in_order(b, sums, 8))
            return compile_unit(unit, target)

    library.compile_unit = compile_emulated


def avx512(kv_dtype, threads=2):
    if host().tiling.isa != "avx2":
        pytest.skip("this processor runs AVX-512 itself, or lacks AVX2")
    install()
    target = EmulatedTarget(host().triple, "icelake-server", (*FEATURES, "+avx512vnni"))
    return CpuOps(kv_dtype or torch.int16, threads, target)
