"""The CPU back end compiled for NEON, whose kernels run under qemu-user on any processor.

Python stays on the host. For each launch, the pages of its tensors are copied to an emulated
process and back. Tasks run one after another, so the thread pool itself is not exercised.
"""

import ctypes
import functools
import mmap
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tgi_py.kernels.cpu import library
from tgi_py.kernels.cpu.native import lora
from tgi_py.kernels.cpu.ops import CpuOps
from tgi_py.kernels.cpu.pool import _words
from tgi_py.kernels.cpu.target import CpuTarget

NEON = CpuTarget("aarch64-unknown-linux-gnu", "neoverse-n1", ("+neon", "+dotprod"))
QEMU, GCC, NM = "qemu-aarch64", "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-nm"

# A page's emulated address is its own less this: the same alignment, clear of qemu's own memory.
OFFSET = 1 << 46
MAX_BYTES = 1 << 30
LOADED = set()  # the units that have been compiled for NEON


def flatten(arguments):
    for argument in arguments:
        yield from flatten(argument) if isinstance(argument, tuple) else [argument]


def span(tensor):
    """The addresses at which a tensor starts and ends."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def pages_of(spans):
    regions = []
    for start, end in sorted(spans):
        start, end = start - start % mmap.PAGESIZE, end + -end % mmap.PAGESIZE
        if regions and start <= regions[-1][1]:
            regions[-1][1] = max(regions[-1][1], end)
        else:
            regions.append([start, end])
    return regions


@functools.cache
def start_runner(unit):
    """The unit's emulated process, and its kernels' addresses there by their addresses here."""
    with tempfile.TemporaryDirectory() as folder:
        code, program = Path(folder, "unit.o"), Path(folder, "runner")
        code.write_bytes(library.object_code(unit, NEON))
        source = Path(__file__).with_name("runner.c")
        subprocess.run([GCC, "-static", source, code, "-lm", "-o", program], check=True)
        lines = subprocess.check_output([NM, "--defined-only", program], text=True).splitlines()
        symbols = {name: int(address, 16) for address, _, name in map(str.split, lines)}
        command = [QEMU, "-cpu", NEON.cpu, program]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        # An empty launch, with one page to echo, shows that the program has been read.
        process.stdin.write(struct.pack("8q", 0, 0, 0, 0, 0, 1, 1 << 40, 4096) + bytes(4096))
        process.stdin.flush()
        assert len(process.stdout.read(4096)) == 4096
    here = library.load(unit, NEON)
    return process, {here[k].address: symbols[name] for name, k in unit.kernels().items()}


class EmulatedPool:
    """Stands in for `KernelThreadPool`."""

    def __init__(self):
        self.banks = []  # adapters' tables hold addresses, of tensors that no launch names

    def run(self, program):
        for launch in program.ops:
            tensors = [x for x in flatten(launch.arguments) if isinstance(x, torch.Tensor)]
            banks = [bank for bank in self.banks if any(x is bank.table for x in tensors)]
            tensors += [x for bank in banks for held in bank._tensors.values() for x in held]
            addresses = [bank.table[..., lora.WEIGHTS :] for bank in banks]
            for each in addresses:
                each[each != 0] -= OFFSET
            self._launch(launch, [span(x) for x in tensors if x.numel()])
            for each in addresses:
                each[each != 0] += OFFSET

    def _launch(self, launch, spans):
        [unit] = [u for u in list(LOADED) if launch.entry in library.load(u, NEON).values()]
        process, addresses = start_runner(unit)
        words = []
        for argument in flatten(launch.arguments):
            first, *rest = _words([argument], [])
            words += [first - OFFSET if rest and first else first, *rest]
        arguments, regions = launch.entry.layout.pack(*words), pages_of(spans)
        if sum(end - start for start, end in regions) > MAX_BYTES:
            pytest.skip("its tensors are too large to copy to the emulator")
        entries = [addresses[each.address] if each else 0 for each in (launch.entry, launch.commit)]
        sizes = launch.tasks, 4 * launch.scratch, len(arguments), len(regions)
        process.stdin.write(struct.pack("6q", *entries, *sizes) + arguments)
        for start, end in regions:
            process.stdin.write(struct.pack("2q", start - OFFSET, end - start))
            process.stdin.write(ctypes.string_at(start, end - start))
        process.stdin.flush()
        for start, end in regions:
            data = process.stdout.read(end - start)
            if len(data) < end - start:
                start_runner.cache_clear()
                pytest.fail(f"a kernel of {unit.label} crashed, with status {process.wait()}")
            for low, high in spans:  # the rest of a page is not ours to write
                if start <= low < end:
                    ctypes.memmove(low, data[low - start : high - start], high - low)


class NeonOps(CpuOps):
    """`CpuOps` for a Neoverse N1, such as Graviton 2."""

    def __init__(self, kv_dtype):
        super().__init__(kv_dtype, 1, NEON)
        self.threads = 2  # so that attention splits its contexts
        self._launch._pool = self._pool = EmulatedPool()

    def new_lora_bank(self, *arguments):
        self._pool.banks.append(super().new_lora_bank(*arguments))
        return self._pool.banks[-1]


@functools.cache
def _note_loaded_units():
    object_code = library.object_code

    def noting(unit, target):
        if target == NEON:
            LOADED.add(unit)
        return object_code(unit, target)

    patch.object(library, "object_code", noting).start()


def neon(kv_dtype):
    if not all(map(shutil.which, (QEMU, GCC, NM))):
        pytest.skip("needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")
    _note_loaded_units()
    return NeonOps(kv_dtype or torch.int16)
