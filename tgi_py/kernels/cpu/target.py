"""The processor to compile for, and the vector width and tile shapes that suit it."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import llvmlite.binding as llvm

from tgi_py.errors import Fault


@dataclass(frozen=True)
class Tiling:
    """The tile shapes that fill the registers of one instruction set."""

    isa: str
    lanes: int  # floats in a register
    panel: int  # outputs in a panel of weights
    tile_panels: tuple[int, ...]  # panels in a matrix's tile of 1, 2, ... rows
    tile_keys: tuple[int, ...]  # columns in attention's tile of 1, 2, ... rows
    streams: int = 1  # pages of weights that are prefetched at once
    prefetch_bytes: int = 4096  # how far ahead of the weights in use
    short_tile_rows: int = 6  # in a tile that needs spare registers, for products or unpacking
    compacts_bf16: bool = False  # see `native.compact`; it needs ports that the FMAs leave free
    fast_subnormals: bool = False  # whether it multiplies them at full speed; Intel's do not


_AVX512 = Tiling("avx512", 16, 64, (1, 1, 1, 1, 1, 1), (32, 32, 32, 32, 32, 32), streams=8)
# AMD's hardware prefetcher follows one stream faster than any prefetch ahead of it does.
_ZEN_AVX512 = replace(_AVX512, streams=1, prefetch_bytes=0)
_AVX2 = Tiling(
    "avx2",
    8,
    16,
    (2, 2, 1, 1, 1, 1),
    (32, 32, 16, 16, 16, 16),
    short_tile_rows=5,
    compacts_bf16=True,
)
# Zen 3 reads a tenth faster with the shorter prefetch.
_ZEN_AVX2 = replace(_AVX2, prefetch_bytes=1024, fast_subnormals=True)
_NEON = Tiling("neon", 4, 16, (2, 2, 1, 1, 1, 1), (32, 32, 16, 16, 16, 16))


@dataclass(frozen=True)
class CpuTarget:
    """A processor, as LLVM describes it."""

    triple: str
    cpu: str
    features: tuple[str, ...]  # as LLVM writes them: "+avx2", "-avx512f"

    def _has(self, *features: str) -> bool:
        return all(f"+{feature}" in self.features for feature in features)

    @functools.cached_property
    def tiling(self) -> Tiling:
        if self.triple.startswith(("aarch64", "arm64")):
            return _NEON
        if self._has("avx512f", "avx512bw", "avx512dq", "avx512vl"):
            return _ZEN_AVX512 if self.cpu.startswith("znver") else _AVX512
        if self._has("avx2", "fma", "f16c"):
            return _ZEN_AVX2 if self.cpu.startswith("znver") else _AVX2
        raise Fault(
            "cpu-unsupported",
            f"The CPU kernels need AVX2 or NEON, which this processor ({self.cpu}) does not offer",
            "give the virtual machine its host's processor type, or pass --kernels reference",
        )

    @functools.cached_property
    def dot(self) -> str | None:
        """The instruction for int8 dot products, as `dot_rows` names it, or None."""
        if self.tiling is _NEON:
            return "sdot" if self._has("dotprod") or self.cpu.startswith("apple") else None
        if self.tiling.isa == "avx512" and self._has("avx512vnni"):
            return "vnni512"
        return "vnni256" if self._has("avxvnni") else "pairs"

    def constants(self) -> dict[str, Any]:
        """The values that `native.constants` leaves open."""
        word_dot = "plain" if self.tiling is _NEON else self.dot
        if word_dot == "pairs" and self.tiling.isa == "avx512":
            word_dot = "pairs512"
        tiling = {name.upper(): value for name, value in vars(self.tiling).items()}
        return tiling | {"DOT": self.dot, "WORD_DOT": word_dot}

    def machine(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=",".join(self.features), opt=2, jit=True
        )


@functools.cache
def host() -> CpuTarget:
    """The processor that this process runs on."""
    try:
        features = llvm.get_host_cpu_features().flatten().split(",")
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name implies them
        features = []
    return CpuTarget(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), tuple(filter(None, features))
    )
