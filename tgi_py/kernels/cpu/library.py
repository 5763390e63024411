"""Compiled kernels: made once, kept on disk as object files, and loaded without numba."""

import contextlib
import functools
import hashlib
import logging
import os
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
from filelock import FileLock

from tgi_py.kernels import batch
from tgi_py.kernels.cpu import block_layout, native
from tgi_py.kernels.cpu.native.language import Native, leaves
from tgi_py.kernels.cpu.target import CpuTarget
from tgi_py.specs import activation, routing
from tgi_py.specs.block_formats import BLOCK_FORMATS
from tgi_py.system.folders import cache_home

log = logging.getLogger(__name__)

_DIGEST_SIZE = hashlib.sha256().digest_size


class CompilationUnit(NamedTuple):
    """A compilation unit: modules of kernels, and their values of KIND and METHOD."""

    name: str
    modules: tuple[ModuleType, ...]
    kind: str | None = None
    method: str | None = None

    @property
    def label(self) -> str:
        return "-".join(filter(None, (self.name, self.method, self.kind)))

    @property
    def rounds_inputs(self) -> bool:
        """Whether it multiplies matrices as integers."""
        return self.method in ("integer", "blocks", "words")

    def min_staged_rows(self, target: CpuTarget) -> int | None:
        """From how many rows on it pays to unpack weights once for all. None if it never does."""
        if (self.method, self.kind) == ("integer", "nibble"):
            # VNNI multiplies on the ports that unpack. AVX2 has ports to spare, and gains nothing.
            return 32 if target.dot in ("vnni256", "vnni512") else None
        return {"compact": 16, "dequantizing": 1}.get(self.method or "")

    def kernels(self) -> dict[str, Native]:
        return {
            f"tgi_{name}": value
            for module in self.modules
            for name, value in vars(module).items()
            if isinstance(value, Native) and value.role == "kernel"
        }


class EntryPoint(NamedTuple):
    """A loaded kernel's entry point."""

    address: int
    layout: struct.Struct  # of its arguments


Library = dict[Native, EntryPoint]


def _constants(unit: CompilationUnit, target: CpuTarget) -> dict[str, Any]:
    constants = target.constants() | {"KIND": unit.kind, "METHOD": unit.method}
    constants["STAGES"] = unit.min_staged_rows(target) is not None
    if unit.rounds_inputs:  # integer sums do not wait on each other, so one panel suffices
        constants["TILE_PANELS"] = (1,) * len(target.tiling.tile_panels)
    if unit.method in ("compact", "dequantizing"):  # two rows of two panels would spill registers
        constants["TILE_PANELS"] = (target.tiling.tile_panels[0], 1, 1, 1, 1)
    if unit.kind in BLOCK_FORMATS:
        constants |= block_layout.constants(BLOCK_FORMATS[unit.kind], target.dot)
    return constants


def compile_unit(unit: CompilationUnit, target: CpuTarget) -> bytes:
    from tgi_py.kernels.cpu.native.compiler import compile_kernels  # numba is slow to import

    return compile_kernels(unit.kernels(), _constants(unit, target), target.machine())


@functools.cache
def _sources_digest() -> str:
    """A digest of every file that kernels are made from."""
    files = sorted(Path(native.__file__).parent.glob("*.py"))
    files += Path(batch.__file__), Path(activation.__file__), Path(routing.__file__)
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


def _folders() -> Iterator[Path]:
    """Where to keep object files, best first."""
    if (home := cache_home()).is_absolute():
        yield home / "kernels"
    with contextlib.suppress(OSError):
        shared = Path(tempfile.gettempdir(), f"tgi-py-kernels-{os.getuid()}")
        shared.mkdir(mode=0o700, exist_ok=True)
        status = shared.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:  # nobody else's code
            yield shared


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    return code if hashlib.sha256(code).digest() == digest else None


def _file_name(unit: CompilationUnit, target: CpuTarget) -> str:
    key = repr((_sources_digest(), target, _constants(unit, target), llvmlite.__version__))
    return f"{unit.label}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.o"


def cached_code(unit: CompilationUnit, target: CpuTarget) -> bytes | None:
    name = _file_name(unit, target)
    return next(filter(None, (_read(folder / name) for folder in _folders())), None)


def object_code(unit: CompilationUnit, target: CpuTarget) -> bytes:
    """The unit's object file: from the cache, or compiled by one process while others wait."""
    if code := cached_code(unit, target):
        return code
    log.info("Compiling the CPU kernels (%s); later starts reuse them", unit.label)
    for folder in _folders():
        path = folder / _file_name(unit, target)
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if stored := _read(path):
                    return stored
                code = code or compile_unit(unit, target)
                path.with_suffix(".part").write_bytes(hashlib.sha256(code).digest() + code)
                path.with_suffix(".part").replace(path)
                return code
    log.warning("No folder can hold the compiled kernels: set XDG_CACHE_HOME to a writable one")
    return code or compile_unit(unit, target)


def _layout(kernel: Native) -> struct.Struct:
    words = ({int: "q", float: "d"}.get(hint, "Qq") for hint in leaves(kernel.parameters[1:]))
    return struct.Struct("=" + "".join(words))


@functools.cache
def load(unit: CompilationUnit, target: CpuTarget) -> Library:
    """The unit's kernels, compiled if need be and loaded into this process."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code(unit, target)))
    engine.finalize_object()
    library = {
        kernel: EntryPoint(engine.get_function_address(name), _layout(kernel))
        for name, kernel in unit.kernels().items()
    }
    engine.detach()  # never freed: a worker may be in this code while the interpreter exits
    return library
