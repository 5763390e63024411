"""Against a driver library that the test builds."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tgi_py.system import devices

DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { if (!getenv("STATUS")) abort(); return atoi(getenv("STATUS")); }
int cuDriverGetVersion(int *version) { *version = atoi(getenv("CUDA") ?: "13000"); return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "NVIDIA L4"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (24UL + device) << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which - 67; return 0; }
"""
ASK = """
import json, sys
from tgi_py.system.devices import find_gpus
gpus, obstacle = find_gpus()
print(json.dumps([gpus, str(obstacle), "torch" in sys.modules]))
"""
VERSION_FILE = """from typing import Optional

__all__ = ['__version__', 'debug', 'cuda', 'git_version', 'hip']
__version__ = '2.13.0'
cuda: Optional[str] = {!r}
hip: Optional[str] = None
"""
L4 = devices.Gpu("NVIDIA L4", 24 << 30, (8, 9))


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """host(torch_cuda, **variables) gives the environment of a host with two GPUs."""
    if not shutil.which("gcc") or sys.platform != "linux":
        pytest.skip("needs gcc, on Linux")
    folder = tmp_path_factory.mktemp("driver")
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)

    def environment(torch_cuda=None, **variables):
        torch = tmp_path_factory.mktemp("site") / "torch"
        (torch / "lib").mkdir(parents=True)
        (torch / "__init__.py").touch()
        (torch / "version.py").write_text(VERSION_FILE.format(torch_cuda))
        if torch_cuda:
            (torch / "lib" / "libtorch_cuda.so").touch()
        path = os.pathsep.join([str(torch.parent), *sys.path])
        return os.environ | {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": path} | variables

    return environment


@pytest.fixture
def find_gpus_with(host, tmp_path):
    def find(*torch_cuda, **variables):
        command, env = [sys.executable, "-P", "-c", ASK], host(*torch_cuda, **variables)
        gpus, obstacle, imported = json.loads(
            subprocess.check_output(command, env=env, cwd=tmp_path)
        )
        assert not imported
        return gpus, obstacle

    return find


def test_it_lists_the_gpus_even_where_torch_cannot_use_them(find_gpus_with):
    gpus, obstacle = find_gpus_with(STATUS="0")
    assert gpus == [["NVIDIA L4", 24 << 30, [8, 9]], ["NVIDIA L4", 25 << 30, [8, 9]]]
    assert "NVIDIA L4" in obstacle and "[torch-without-cuda]" in obstacle


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"STATUS": "100", "CUDA_VISIBLE_DEVICES": "x"}, "no GPU with CUDA_VISIBLE_DEVICES='x'"),
        ({"STATUS": "803"}, "gave CUDA error 803"),
        ({}, "driver crashed"),
    ],
)
def test_a_driver_that_fails_gets_a_sentence(find_gpus_with, variables, message):
    gpus, obstacle = find_gpus_with(**variables)
    assert gpus == [] and message in obstacle


@pytest.mark.parametrize(
    ("torch_cuda", "driver"), [("12.6", 12000), ("12.6", 13000), ("13.2", 13000)]
)
def test_any_driver_of_the_same_major_version_or_later_will_do(find_gpus_with, torch_cuda, driver):
    gpus, obstacle = find_gpus_with(torch_cuda, STATUS="0", CUDA=str(driver))
    assert len(gpus) == 2 and obstacle == "None"


@pytest.mark.parametrize(
    ("torch_cuda", "driver", "supports", "remedy"),
    [
        ("13.0", 12090, "12.9", "580 or later, or install torch's CUDA 12 build"),
        ("13.0", 11040, "11.4", "580 or later, or pass"),  # no build of this torch runs on it
        ("12.6", 11040, "11.4", "525 or later, or pass"),
        ("14.0", 13010, "13.1", "one for CUDA 14, or install torch's CUDA 13 build"),
    ],
)
def test_an_older_driver_is_named(find_gpus_with, torch_cuda, driver, supports, remedy):
    _, obstacle = find_gpus_with(torch_cuda, STATUS="0", CUDA=str(driver))
    assert f"for CUDA {supports}, is too old" in obstacle and remedy in obstacle
    assert f"built for CUDA {torch_cuda}" in obstacle and "[gpu-driver-too-old]" in obstacle


def test_the_drivers_release_is_read_where_it_shows(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_probe", lambda: (0, (L4,), 12020))
    monkeypatch.setattr(devices, "_DRIVER_RELEASE", path := tmp_path / "version")
    assert str(devices.installed_driver()) == "for CUDA 12.2"
    path.write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.183.01  Sun May 12 2024")
    assert str(devices.installed_driver()) == "535.183.01 for CUDA 12.2"


def test_doctor_and_serve_stop_at_an_old_driver(host, tiny_llama):
    def run(*arguments):
        command = [sys.executable, "-m", "tgi_py", *arguments, "--model-id", tiny_llama]
        env = host("13.0", STATUS="0", CUDA="12020")
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    doctor = run("doctor")
    assert doctor.returncode == 1 and "Device   NVIDIA L4" in doctor.stdout
    assert "Fault [gpu-driver-too-old]" in doctor.stdout and "1 fault found" in doctor.stdout
    assert run("doctor", "--device", "cpu").returncode == 0
    serve = run("serve", "--hostname", "127.0.0.1", "--port", "0")
    [line] = [line for line in (serve.stdout + serve.stderr).splitlines() if " INFO " not in line]
    assert serve.returncode != 0 and "--build-arg CUDA=12" in line and "too-old]" in line


def test_the_probe_imports_nothing_from_the_working_folder(find_gpus_with, tmp_path):
    for module in ("json", "ctypes", "tgi_py"):
        (tmp_path / f"{module}.py").write_text("open('imported', 'w')")
    gpus, _ = find_gpus_with(STATUS="0")
    assert len(gpus) == 2 and not (tmp_path / "imported").exists()


def test_one_module_starts_every_child_python():
    package = Path(devices.__file__).parents[1]
    starters = [
        path.name
        for path in package.rglob("*.py")
        if re.search(r"sys\.executable|multiprocessing|ProcessPool", path.read_text("utf-8"))
    ]
    assert starters == ["children.py"]


@pytest.mark.parametrize(
    ("mark", "message"), [("/", "--gpus all"), ("/absent", "No NVIDIA driver")]
)
def test_no_driver_in_a_container_and_outside(monkeypatch, mark, message):
    monkeypatch.setattr(devices, "_DRIVER", "libabsent.so.1")
    monkeypatch.setattr(devices, "_CONTAINER_MARKS", [mark])
    assert message in str(devices.find_gpus.__wrapped__().obstacle)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton has Linux wheels only")
def test_a_missing_compiler_or_header_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setenv("CC", "absent-cc")
    assert "there is no absent-cc" in str(devices.triton_obstacle([L4]))
    monkeypatch.setenv("CC", sys.executable)
    assert devices.triton_obstacle([L4]).code == "no-python-headers"
    (tmp_path / "Python.h").touch()
    assert devices.triton_obstacle([L4]) is None
