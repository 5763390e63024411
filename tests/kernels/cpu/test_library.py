"""The cache of compiled kernels."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tgi_py.kernels.cpu import library, native
from tgi_py.kernels.cpu.ops import CpuOps
from tgi_py.kernels.cpu.pool import BASE_UNIT
from tgi_py.kernels.cpu.target import host


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Empty caches, and a compiler that only counts."""
    calls = []

    def compile_unit(unit, target):
        calls.append(unit)
        time.sleep(0.05)
        return b"code"

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(library, "compile_unit", compile_unit)
    return calls


def code():
    return library.object_code(BASE_UNIT, host())


def test_a_warm_start_never_imports_numba():
    CpuOps(torch.float16, 1)
    script = """
import sys, torch
from tgi_py.kernels.cpu.ops import CpuOps
out = torch.ones(3, 9000)
CpuOps(torch.float16, 2).add(torch.ones(3, 9000), out)
assert out.eq(2).all() and "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_starts_at_once_compile_once(compiles):
    with ThreadPoolExecutor(4) as pool:
        assert [f.result() for f in [pool.submit(code) for _ in range(4)]] == [b"code"] * 4
    assert len(compiles) == 1


def test_a_damaged_file_is_replaced(compiles, tmp_path):
    code()
    (path,) = tmp_path.rglob("*.o")
    path.write_bytes(path.read_bytes()[:-1])
    assert code() == code() == b"code"
    assert len(compiles) == 2


def test_another_processor_or_variant_compiles_anew(compiles):
    code()
    library.object_code(BASE_UNIT, replace(host(), features=(*host().features, "+new")))
    library.object_code(BASE_UNIT._replace(kind="f32"), host())
    assert len(compiles) == 3


def test_a_change_to_any_source_compiles_anew(compiles, tmp_path, monkeypatch):
    sources = shutil.copytree(Path(native.__file__).parent, tmp_path / "native")
    monkeypatch.setattr(native, "__file__", str(sources / "__init__.py"))
    monkeypatch.setattr(library, "_sources_digest", library._sources_digest.__wrapped__)
    code()
    with (sources / "maths.py").open("a") as file:
        file.write("# changed")
    code()
    assert len(compiles) == 2


def test_a_home_that_cannot_be_written_falls_back_to_a_temporary_folder(compiles, tmp_path):
    (tmp_path / "cache").touch()  # root ignores permissions, but not this
    assert code() == code() == b"code"
    assert len(compiles) == 1


def test_a_folder_that_others_can_write_is_not_used(compiles, tmp_path, caplog):
    (tmp_path / "cache").touch()
    shared = tmp_path / f"tgi-py-kernels-{os.getuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    assert code() == b"code"
    assert not list(shared.iterdir())
    assert "XDG_CACHE_HOME" in caplog.text
